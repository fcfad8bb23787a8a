{{- $role := list . "scheduler" }}
{{- $store := .Values.scheduler.store }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "octavo.metadata" $role | nindent 2 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  strategy: {rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  selector:
    matchLabels: {{- include "octavo.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "octavo.selector" $role | nindent 8 }}
    spec:
      {{- include "octavo.pod" $role | nindent 6 }}
      containers:
        - {{ include "octavo.container" $role | indent 10 | trim }}
          args: [scheduler, --metrics-port, "9090"]
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          # One that waits for its first worker is alive, and not ready.
          startupProbe: {tcpSocket: {port: grpc}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {tcpSocket: {port: grpc}, timeoutSeconds: 10}
          readinessProbe: {{- include "octavo.health" 50051 | nindent 12 }}
          {{- include "octavo.linger" . | nindent 10 }}
          resources: {{ include "octavo.resources" .Values.scheduler }}
          volumeMounts:
            - {name: store, mountPath: /state}
            {{- include "octavo.mounts" $role | indent 12 }}
      volumes:
        - name: store
          persistentVolumeClaim:
            claimName: {{ $store.existingClaim | default (print (include "octavo.name" .) "-store") }}
        {{- include "octavo.volumes" $role | indent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "octavo.metadata" $role | nindent 2 }}
spec:
  selector: {{- include "octavo.selector" $role | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: metrics, port: 9090, targetPort: metrics}
{{- if not $store.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "octavo.metadata" (list . "store") | nindent 2 }}
  # The adapters and the usage records outlive the release.
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ $store.accessMode }}]
  {{- with $store.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: {{ $store.size }}}}
{{- end }}
