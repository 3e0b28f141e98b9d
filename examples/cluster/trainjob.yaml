# A job of Kubeflow Trainer in which a replaced pod rejoins. Make the secret as for job.yaml, put your
# image below, and then:
#
#   kubectl apply -f trainjob.yaml
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: ringmend
spec:
  mlPolicy:
    numNodes: 3
    # Kubeflow then sets the PET_ variables, from which `ringmend run` learns its place.
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              # A failed pod is replaced alone, once it has ended, by one with the same name.
              backoffLimit: 30
              podReplacementPolicy: Failed
              template:
                spec:
                  restartPolicy: Never
                  containers:
                    - name: node
                      image: your-image
                      command: [ringmend, run, -n, "1", --on-failure, continue,
                                --, python, examples/replica_fashion_mnist.py]
                      env:
                        - name: RINGMEND_TOKEN
                          valueFrom:
                            secretKeyRef: {name: train, key: token}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    kind: TrainingRuntime
    name: ringmend
