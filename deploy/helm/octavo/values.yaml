# A Hugging Face id, or a folder in the image or in worker.cache.
model: HuggingFaceTB/SmolLM2-135M-Instruct

# Build it from the repository's Dockerfile.
image:
  repository: octavo
  tag: ""  # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

# After SIGTERM, how long a pod finishes its requests before it hands the rest over.
drainSeconds: 25

# Names of Secrets that you make.
secrets:
  # With the key keys.toml. Either give this, or set allowUnauthenticated.
  apiKeys: ""
  # With the keys secret and redis-password, of letters and digits. Default: the chart makes one.
  internal: ""
  # With the keys tls.crt, tls.key and ca.crt. The certificate must bear tlsServerName.
  tls: ""
  # With the key token, for gated and private models.
  huggingFace: ""
  # With the key url, for a Redis of your own in place of the chart's.
  redis: ""
  # With the key url, for a Redis of your own in place of the chart's `responses`.
  responses: ""

tlsServerName: octavo-service
# Serves anyone who can reach the gateway.
allowUnauthenticated: false

# In each of these three, `settings` takes those of its command, such as max_batch_size: 128.
# The memory limit is the memory request, unless `resources.limits.memory` gives another.
# The three `extra` lists take entries as a pod's own env, volumes and volumeMounts do.
gateway:
  replicas: 2
  settings:
    # With memory, previous_response_id works only on the gateway that made the response.
    response_store: redis
  serviceType: ClusterIP
  resources:
    requests: {cpu: 1, memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  runtimeClassName: ""
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

scheduler:
  replicas: 2
  settings: {}
  # The adapter store and the usage records. All schedulers mount it.
  store:
    existingClaim: ""
    storageClass: ""
    accessMode: ReadWriteMany
    size: 256Gi
  resources:
    requests: {cpu: 2, memory: 4Gi}
  nodeSelector: {}
  tolerations: []
  runtimeClassName: ""
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

worker:
  replicas: 2
  settings: {}
  # 0 runs on the CPU. With several, tp is their number over pp, unless `settings` gives it.
  gpus: 1
  # How long a download and a first start may take.
  startupSeconds: 1800
  # Models and compiled kernels. Default: a folder that lasts as long as the pod.
  cache:
    existingClaim: ""
  # A worker sizes its host pools and caches to fit its memory limit, and refuses settings that
  # would not fit. Raise the memory along with kv_host_bytes, tp or pp.
  resources:
    requests: {cpu: 4, memory: 16Gi}
  # The size of /dev/shm, which NCCL needs with tp or pp. What is used of it counts as memory.
  sharedMemory: 2Gi
  nodeSelector: {}
  tolerations: []
  runtimeClassName: ""
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  # Needs an adapter, such as prometheus-adapter, that offers the metric as an external one.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    metric: octavo_sequences_waiting
    waitingPerWorker: 16
    scaleDownSeconds: 600

redis:
  image: redis:7-alpine
  resources:
    requests: {cpu: 250m, memory: 1Gi}

# The gateways share their stored responses through a second Redis, so that users' conversations
# cannot fill the fleet's. When it is full it drops the oldest.
responses:
  maxMemory: 1gb
  resources:
    requests: {cpu: 250m, memory: 1536Mi}
