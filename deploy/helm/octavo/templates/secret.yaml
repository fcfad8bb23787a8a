{{- if not .Values.secrets.internal }}
{{- /* An upgrade keeps the values that the running pods have. */}}
{{- $old := (lookup "v1" "Secret" .Release.Namespace (include "octavo.internal" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "octavo.metadata" (list . "internal") | nindent 2 }}
data:
  {{- range $key := list "secret" "redis-password" }}
  {{ $key }}: {{ get $old $key | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
