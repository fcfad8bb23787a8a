{{- $role := list . "gateway" }}
{{- $scheme := empty .Values.secrets.tls | ternary "HTTP" "HTTPS" }}
{{- if not (or .Values.secrets.apiKeys .Values.allowUnauthenticated) }}
{{- fail "set secrets.apiKeys, or allowUnauthenticated=true" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "octavo.metadata" $role | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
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
            {{- if not .Values.secrets.apiKeys }}
            - {name: OCTAVO_ALLOW_UNAUTHENTICATED, value: "true"}
            {{- end }}
            {{- if not (hasKey .Values.gateway.settings "resume_seconds") }}
            - {name: OCTAVO_RESUME_SECONDS, value: "60"}
            {{- end }}
            {{- if not (hasKey .Values.gateway.settings "spread_requests") }}
            - {name: OCTAVO_SPREAD_REQUESTS, value: "true"}
            {{- end }}
          args: [gateway, --server, "{{ include "octavo.name" . }}-scheduler:50051"]
          ports: [{name: http, containerPort: 8000}]
          startupProbe:
            httpGet: {path: /health/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 10
            periodSeconds: 5
          {{- include "octavo.linger" . | nindent 10 }}
          resources: {{ include "octavo.resources" .Values.gateway }}
          volumeMounts: {{- include "octavo.mounts" $role | indent 12 }}
      volumes: {{- include "octavo.volumes" $role | indent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "octavo.metadata" $role | nindent 2 }}
spec:
  type: {{ .Values.gateway.serviceType }}
  selector: {{- include "octavo.selector" $role | nindent 4 }}
  ports: [{name: http, port: 8000, targetPort: http}]
