# Two pods of four ranks each. Put your image below, and then:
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
  completions: 2
  parallelism: 2
  # Under on-failure=abort, one lost pod ends them all.
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: trainer
          image: your-image
          command: [ringmend, run, -n, "4", --nnodes, "2", --node-rank, $(NODE_RANK),
                    --rendezvous, "train-0.train:7400", --, python, train.py]
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: RINGMEND_TOKEN
              valueFrom:
                secretKeyRef: {name: train, key: token}
