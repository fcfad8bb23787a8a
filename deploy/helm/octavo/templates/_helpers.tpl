{{/* Short enough for the longest suffix. */}}
{{- define "octavo.name" -}}
{{ contains "octavo" .Release.Name | ternary .Release.Name (print .Release.Name "-octavo") | trunc 50 | trimSuffix "-" }}
{{- end }}

{{/* The next four take (list root role). */}}
{{- define "octavo.selector" -}}
app.kubernetes.io/name: octavo
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "octavo.metadata" -}}
name: {{ include "octavo.name" (first .) }}-{{ last . }}
labels:
  {{- include "octavo.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "octavo.pod" -}}
{{- $root := first . }}{{ $own := index $root.Values (last .) -}}
# Its variables for a Service named octavo-x would look like misspelt settings.
enableServiceLinks: false
automountServiceAccountToken: false
terminationGracePeriodSeconds: {{ add (ceil $root.Values.drainSeconds | int) 15 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with $own.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
imagePullSecrets: {{ toJson $root.Values.image.pullSecrets }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
{{- end }}

{{/* It ends in the list of variables, which the caller may add to. */}}
{{- define "octavo.container" -}}
{{- $root := first . }}{{ $role := last . }}{{ $values := $root.Values -}}
name: {{ $role }}
image: "{{ $values.image.repository }}:{{ $values.image.tag | default $root.Chart.AppVersion }}"
imagePullPolicy: {{ $values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
env:
  - {name: OCTAVO_DRAIN_SECONDS, value: {{ quote $values.drainSeconds }}}
  - {name: OCTAVO_SERVICE_SECRET_FILE, value: /secrets/internal/secret}
  {{- if $values.secrets.tls }}
  - {name: OCTAVO_TLS_CERT, value: /secrets/tls/tls.crt}
  - {name: OCTAVO_TLS_KEY, value: /secrets/tls/tls.key}
  - {name: OCTAVO_TLS_CA, value: /secrets/tls/ca.crt}
  - {name: OCTAVO_TLS_SERVER_NAME, value: {{ quote $values.tlsServerName }}}
  {{- end }}
  {{- if and $values.secrets.apiKeys (ne $role "worker") }}
  - {name: OCTAVO_API_KEYS, value: /secrets/keys/keys.toml}
  {{- end }}
  {{- if ne $role "gateway" }}
  - name: OCTAVO_ADVERTISE_ADDRESS
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- end }}
  {{- if or (ne $role "gateway") (eq (get $values.gateway.settings "response_store") "redis") }}
  {{- $redis := eq $role "gateway" | ternary "responses" "redis" }}
  {{- with get $values.secrets $redis }}
  - name: OCTAVO_REDIS
    valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}
  {{- else }}
  - name: REDIS_PASSWORD
    valueFrom: {secretKeyRef: {name: {{ include "octavo.internal" $root }}, key: redis-password}}
  - name: OCTAVO_REDIS
    value: redis://:$(REDIS_PASSWORD)@{{ include "octavo.name" $root }}-{{ $redis }}:6379
  {{- end }}
  - {name: OCTAVO_REDIS_PREFIX, value: {{ include "octavo.name" $root }}}
  {{- end }}
  {{- range $name, $value := (index $values $role).settings }}
  - name: OCTAVO_{{ upper $name | replace "-" "_" }}
    value: {{ include "octavo.text" $value | quote }}
  {{- end }}
  {{- range (index $values $role).extraEnv }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* The memory limit defaults to the request, so that a pod takes no more than its node set aside. */}}
{{- define "octavo.resources" -}}
{{- $resources := deepCopy (.resources | default dict) }}
{{- with dig "requests" "memory" "" $resources }}
{{- $resources = merge $resources (dict "limits" (dict "memory" .)) }}
{{- end }}
{{- with .gpus }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" .)) }}
{{- end }}
{{- toJson $resources }}
{{- end }}

{{/* Helm would print a large number as 1e+06. */}}
{{- define "octavo.text" -}}
{{ if kindIs "slice" . }}{{ join "," . }}{{ else if kindIs "string" . }}{{ . }}{{ else }}{{ toJson . }}{{ end }}
{{- end }}

{{- define "octavo.internal" -}}
{{ .Values.secrets.internal | default (print (include "octavo.name" .) "-internal") }}
{{- end }}

{{/* Whole folders, because a file mounted alone would not get its Secret's edits. */}}
{{- define "octavo.secretNames" -}}
{{- $root := first . }}{{ $secrets := $root.Values.secrets -}}
internal: {{ include "octavo.internal" $root }}
{{- if $secrets.tls }}
tls: {{ $secrets.tls }}
{{- end }}
{{- if and $secrets.apiKeys (ne (last .) "worker") }}
keys: {{ $secrets.apiKeys }}
{{- end }}
{{- end }}

{{/* These two list the Secrets, and then whatever the values add for the role. */}}
{{- define "octavo.mounts" -}}
{{- range $name, $_ := include "octavo.secretNames" . | fromYaml }}
- {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
{{- end }}
{{- range (index (first .).Values (last .)).extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "octavo.volumes" -}}
{{- range $name, $secret := include "octavo.secretNames" . | fromYaml }}
- {name: {{ $name }}, secret: {secretName: {{ quote $secret }}, defaultMode: 288}}
{{- end }}
{{- range (index (first .).Values (last .)).extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Kubernetes' own gRPC probe has no TLS. */}}
{{- define "octavo.health" -}}
exec: {command: [python, /src/deploy/health_check.py, "127.0.0.1:{{ . }}"]}
timeoutSeconds: 10
periodSeconds: 5
{{- end }}

{{/* A Service goes on sending to a pod for a moment after it is told to stop. */}}
{{- define "octavo.linger" -}}
lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
{{- end }}
