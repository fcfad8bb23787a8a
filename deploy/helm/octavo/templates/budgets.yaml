{{- range $name := list "gateway" "scheduler" "worker" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "octavo.metadata" (list $ $name) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "octavo.selector" (list $ $name) | nindent 6 }}
{{- end }}
