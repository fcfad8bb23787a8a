{{- $role := list . "worker" }}
{{- $worker := .Values.worker }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "octavo.metadata" $role | nindent 2 }}
spec:
  {{- if not $worker.autoscaling.enabled }}
  replicas: {{ $worker.replicas }}
  {{- end }}
  # There may be no spare GPU for an extra pod.
  strategy: {rollingUpdate: {maxUnavailable: 1, maxSurge: 0}}
  selector:
    matchLabels: {{- include "octavo.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "octavo.selector" $role | nindent 8 }}
    spec:
      {{- include "octavo.pod" $role | nindent 6 }}
      containers:
        - {{ include "octavo.container" $role | indent 10 | trim }}
            {{- with .Values.secrets.huggingFace }}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
            {{- end }}
            {{- if and (gt (int $worker.gpus) 1) (not (hasKey $worker.settings "tp")) }}
            {{- $stages := get $worker.settings "pp" | default 1 | int }}
            {{- if mod (int $worker.gpus) $stages }}
            {{- fail "worker.settings.pp must divide worker.gpus" }}
            {{- end }}
            - {name: OCTAVO_TP, value: {{ div (int $worker.gpus) $stages | quote }}}
            {{- end }}
          args: [worker, {{ quote .Values.model }}, --device, {{ empty $worker.gpus | ternary "cpu" "cuda" }}]
          ports: [{name: grpc, containerPort: 50061}]
          startupProbe:
            {{- include "octavo.health" 50061 | nindent 12 }}
            failureThreshold: {{ div $worker.startupSeconds 5 | max 1 }}
          livenessProbe:
            {{- include "octavo.health" 50061 | nindent 12 }}
            failureThreshold: 12
          readinessProbe: {{- include "octavo.health" 50061 | nindent 12 }}
          resources: {{ include "octavo.resources" $worker }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            {{- include "octavo.mounts" $role | indent 12 }}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote $worker.sharedMemory }}}
        - name: cache
          {{- if $worker.cache.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote $worker.cache.existingClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- include "octavo.volumes" $role | indent 8 }}
{{- with $worker.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "octavo.metadata" $role | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "octavo.name" $ }}-worker}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: External
      external:
        metric:
          name: {{ quote .metric }}
          selector: {matchLabels: {service: {{ include "octavo.name" $ }}-scheduler}}
        target: {type: AverageValue, averageValue: {{ quote .waitingPerWorker }}}
  behavior:
    # A queue is empty whenever there are enough workers, so they go slowly.
    scaleDown:
      stabilizationWindowSeconds: {{ .scaleDownSeconds }}
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
{{- end }}
