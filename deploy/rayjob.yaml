# One job on a cluster that lasts as long as it does. docs/deploying.md names the two Secrets to make first.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raywake-lm-tiny
spec:
  entrypoint: raywake train lm-tiny run.dir=s3://BUCKET/lm-tiny workers.gpu=true 'workers.count=[4,8]' --address auto
  backoffLimit: 2  # if the head is lost, the same command resumes on a new cluster
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "900"  # for the last checkpoint; Ray's own limit is 3 seconds
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: raywake-token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP  # the dashboard is reached by kubectl port-forward, and from no outside address
      enableIngress: false
      rayStartParams: {num-cpus: "0", object-store-memory: "2000000000"}  # it runs drivers, and no workers
      template:
        spec:
          terminationGracePeriodSeconds: 120
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: head
              image: raywake:0.1.0-cuda  # the workers' image, so that a job finds the same packages on all nodes
              envFrom: [{secretRef: {name: raywake-storage}}]
              env:  # the workers can save only while the head is there, so it stays as long as they do
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: [{name: shm, mountPath: /dev/shm}]
          volumes: [{name: shm, emptyDir: {medium: Memory, sizeLimit: 4Gi}}]
    workerGroupSpecs:
      - groupName: gpu
        minReplicas: 1
        maxReplicas: 2
        rayStartParams: {object-store-memory: "16000000000"}
        template:
          spec:
            restartPolicy: Never  # the autoscaler replaces a pod that has failed
            terminationGracePeriodSeconds: 120
            securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: worker
                image: raywake:0.1.0-cuda
                envFrom: [{secretRef: {name: raywake-storage}}]
                env:
                  # How long a pod that is being deleted gives its workers to save.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
                  - {name: RAYWAKE_CACHE_LIMIT, value: 100GiB}  # for shards; the volume also holds models
                securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
                resources:  # a pod for each machine, so that NCCL reaches all its GPUs directly
                  requests: {cpu: "40", memory: 160Gi, nvidia.com/gpu: "4", ephemeral-storage: 250Gi}
                  limits: {cpu: "40", memory: 160Gi, nvidia.com/gpu: "4"}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
                  - {name: cache, mountPath: /home/ray/.cache}
            volumes:
              # Ray's object store, and 4 GiB for each GPU's NCCL buffers and loader workers
              - {name: shm, emptyDir: {medium: Memory, sizeLimit: 32Gi}}
              - {name: cache, emptyDir: {sizeLimit: 200Gi}}  # shards and downloaded models
