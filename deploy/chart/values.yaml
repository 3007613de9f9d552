image:
  # Where you pushed what deploy/Dockerfile builds. It is required.
  repository: ""
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The daemon's settings, as in docs/daemon.md. Empty ones take its defaults.
policy: lend
# The most of each GPU that pods get, such as 64GiB or 80%.
pool: ""
# The most RAM that one container pins, such as 64GiB. Its memory limit bounds that too.
hostLimit: ""
# What is set aside on a GPU for each container's CUDA context.
context: ""

# Supply pods through CDI. It needs a runtime that has CDI on, and `nvidia-ctk cdi generate`.
cdi:
  enabled: false

# Write labels for Node Feature Discovery, which is installed apart.
nodeLabels:
  enabled: true

metrics:
  enabled: true
  port: 9477
  # It needs the Prometheus Operator.
  podMonitor:
    enabled: false
    labels: {}

hostPaths:
  devicePlugins: /var/lib/kubelet/device-plugins
  # Under the kubelet's --root-dir.
  podResources: /var/lib/kubelet/pod-resources
  # It must outlast a reboot, and not be mounted noexec.
  state: /var/lib/overspill
  cdi: /var/run/cdi
  features: /etc/kubernetes/node-feature-discovery/features.d

# "nvidia", unless NVIDIA's runtime is the nodes' default.
runtimeClassName: ""
priorityClassName: system-node-critical
nodeSelector: {}
# Nodes that are labelled as having an NVIDIA GPU, by Node Feature Discovery, the GPU Operator or you.
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: nvidia.com/gpu.present, operator: In, values: ["true"]}
        - matchExpressions:
            - {key: feature.node.kubernetes.io/pci-10de.present, operator: In, values: ["true"]}
        - matchExpressions:
            - {key: feature.node.kubernetes.io/pci-0302_10de.present, operator: In, values: ["true"]}
        - matchExpressions:
            - {key: feature.node.kubernetes.io/pci-0300_10de.present, operator: In, values: ["true"]}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
podAnnotations: {}
# No CPU limit: pods wait for the daemon's answers.
resources:
  requests: {cpu: 100m, memory: 128Mi}
  limits: {memory: 1Gi}

# Root, since the kubelet's sockets are root's, but with no capability.
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
