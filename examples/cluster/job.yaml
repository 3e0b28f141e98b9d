# An indexed Job in which a replaced pod rejoins. Put your image below, and then:
#
#   head -c 24 /dev/urandom | base64 | kubectl create secret generic train --from-file=token=/dev/stdin
#   kubectl apply -f job.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Gives pod I the name train-I.train, from the moment it has an address.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # With three or more, the others have a quorum whichever is lost.
  completions: 3
  parallelism: 3
  # A failed pod is replaced alone, once it has ended, by one with the same index and name.
  backoffLimitPerIndex: 10
  podReplacementPolicy: Failed
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: trainer
          image: your-image
          command: [ringmend, run, -n, "1", --nnodes, "3", --node-rank, $(NODE_RANK),
                    --rendezvous, "train-0.train:7400", --on-failure, continue,
                    --, python, examples/replica_fashion_mnist.py]
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: RINGMEND_TOKEN
              valueFrom:
                secretKeyRef: {name: train, key: token}
