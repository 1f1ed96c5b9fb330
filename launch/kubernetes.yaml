# An indexed Job, for Kubernetes 1.31 or later. Replace IMAGE, the store's URL and, everywhere, my-run. Then:
#
#     kubectl create configmap my-run --from-file run.yaml
#     kubectl create secret generic my-run --from-env-file credentials.env
#     kubectl apply --filename launch/kubernetes.yaml
#
# Gives the first pod the name my-run-0.my-run.
apiVersion: v1
kind: Service
metadata:
  name: my-run
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: my-run
---
apiVersion: batch/v1
kind: Job
metadata:
  name: my-run
spec:
  completionMode: Indexed
  completions: &nodes 2  # Change NNODES with it.
  parallelism: *nodes
  # The other pods stay until the first has merged and uploaded, in case it has to be replaced.
  successPolicy:
    rules:
      - succeededIndexes: "0"
  # platform.sh restarts after a crash. A pod that gives up, or runs out of memory, is replaced once.
  backoffLimitPerIndex: 1
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      - action: FailJob  # Bad input, a failed gate, divergence, no signal, or a stop that you asked for.
        onExitCodes: {containerName: node, operator: In, values: [2, 3, 4, 5, 75]}
      - action: Ignore  # Stopped by SIGTERM.
        onExitCodes: {containerName: node, operator: In, values: [143]}
      - action: Ignore  # Preempted or evicted, or its machine is gone.
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      subdomain: my-run
      restartPolicy: Never
      terminationGracePeriodSeconds: 600  # For a save and its upload.
      # serviceAccountName: trainer  # With workload identity, the store needs no Secret.
      containers:
        - name: node
          image: IMAGE  # Built from the project's Dockerfile.
          command: [/opt/qlora/launch/platform.sh, kubernetes]
          args:
            - auto  # As for torchrun.sh. dpo, kto, grpo, reward or distill may follow.
            - --config=/config/run.yaml
            - --remote_dir=s3://BUCKET/my-run
            - --output_dir=/scratch/output
            - --save_minutes=5
          workingDir: /scratch
          env:
            - {name: NNODES, value: "2"}
            - {name: MASTER_ADDR, value: my-run-0.my-run}
            - {name: HF_HOME, value: /scratch/huggingface}
            - name: QLORA_DIST_LAUNCH_ID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
          envFrom:
            - secretRef: {name: my-run, optional: true}  # HF_TOKEN, AWS_ACCESS_KEY_ID and the like.
          resources:
            limits: {nvidia.com/gpu: "8"}
            # `qlora-dist plan` gives the memory and the disk. A pod that asks for less than it uses is evicted first.
            requests: {memory: 128Gi, ephemeral-storage: 300Gi}
          volumeMounts:
            - {name: config, mountPath: /config}
            - {name: scratch, mountPath: /scratch}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: my-run}}
        - {name: scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}  # NCCL needs more than a container's 64 MiB.
