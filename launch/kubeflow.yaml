# A TrainJob, for Kubeflow Trainer 2 on Kubernetes 1.31 or later. Replace IMAGE, the store's URL and, everywhere,
# my-run. Then:
#
#     kubectl create configmap my-run --from-file run.yaml
#     kubectl create secret generic my-run --from-env-file credentials.env
#     kubectl apply --filename launch/kubeflow.yaml
#
# It has a runtime of its own, since torch-distributed would restart a pod after any exit code.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: my-run
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    torch: {}
  template:
    spec:
      failurePolicy:
        maxRestarts: 0  # The Job does the retrying, and its failure is final.
      replicatedJobs:
        - name: node
          replicas: 1
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:  # kubernetes.yaml explains these policies.
              completionMode: Indexed
              successPolicy:
                rules:
                  - succeededIndexes: "0"
              backoffLimitPerIndex: 1
              maxFailedIndexes: 0
              podFailurePolicy:
                rules:
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: In, values: [2, 3, 4, 5, 75]}
                  - action: Ignore
                    onExitCodes: {containerName: node, operator: In, values: [143]}
                  - action: Ignore
                    onPodConditions: [{type: DisruptionTarget, status: "True"}]
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 600  # For a save and its upload.
                  # serviceAccountName: trainer  # With workload identity, the store needs no Secret.
                  containers:
                    - name: node
                      workingDir: /scratch
                      env:
                        - {name: HF_HOME, value: /scratch/huggingface}
                        - name: QLORA_DIST_LAUNCH_ID
                          valueFrom:
                            fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
                      envFrom:
                        - secretRef: {name: my-run, optional: true}  # HF_TOKEN, AWS_ACCESS_KEY_ID and the like.
                      volumeMounts:
                        - {name: config, mountPath: /config}
                        - {name: scratch, mountPath: /scratch}
                        - {name: shared-memory, mountPath: /dev/shm}
                  volumes:
                    - {name: config, configMap: {name: my-run}}
                    - {name: scratch, emptyDir: {}}
                    - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: my-run
spec:
  runtimeRef: {kind: TrainingRuntime, name: my-run}
  trainer:
    numNodes: 2
    resourcesPerNode:
      limits: {nvidia.com/gpu: "8"}
      # `qlora-dist plan` gives the memory and the disk. A pod that asks for less than it uses is evicted first.
      requests: {memory: 128Gi, ephemeral-storage: 300Gi}
    image: IMAGE  # Built from the project's Dockerfile.
    command: [/opt/qlora/launch/platform.sh, kubeflow]
    args:
      - auto  # As for torchrun.sh. dpo, kto, grpo, reward or distill may follow.
      - --config=/config/run.yaml
      - --remote_dir=s3://BUCKET/my-run
      - --output_dir=/scratch/output
      - --save_minutes=5
