{{- range $name := list "redis" "responses" }}
{{- $isWanted := or (eq $name "redis") (eq (get $.Values.gateway.settings "response_store") "redis") }}
{{- if and $isWanted (not (get $.Values.secrets $name)) }}
{{- $role := list $ $name }}{{ $own := get $.Values $name }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "octavo.metadata" $role | nindent 2 }}
spec:
  replicas: 1
  # Two at once would each hold part of the data.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "octavo.selector" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "octavo.selector" $role | nindent 8 }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: redis
          image: {{ quote $.Values.redis.image }}
          # Nothing is saved. The fleet writes its state again, and conversations stay off the disk.
          args: [redis-server, --save, "", --appendonly, "no", --requirepass, $(REDIS_PASSWORD)
            {{- with $own.maxMemory }}, --maxmemory, {{ include "octavo.text" . | quote }}, --maxmemory-policy, volatile-ttl{{ end }}]
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: {{ include "octavo.internal" $ }}, key: redis-password}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          ports: [{name: redis, containerPort: 6379}]
          livenessProbe: {tcpSocket: {port: redis}}
          readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 2}
          resources: {{ toJson $own.resources }}
---
apiVersion: v1
kind: Service
metadata: {{- include "octavo.metadata" $role | nindent 2 }}
spec:
  selector: {{- include "octavo.selector" $role | nindent 4 }}
  ports: [{name: redis, port: 6379, targetPort: redis}]
{{- end }}
{{- end }}
