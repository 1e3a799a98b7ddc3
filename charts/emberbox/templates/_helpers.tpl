{{/* Names are fixed, since a cluster has one Emberbox. Each helper takes the root and a component's name. */}}

{{- define "emberbox.selector" -}}
app.kubernetes.io/name: emberbox
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "emberbox.metadata" -}}
{{- $root := index . 0 -}}
name: emberbox-{{ index . 1 }}
namespace: {{ $root.Release.Namespace }}
labels:
  {{- include "emberbox.selector" . | nindent 2 }}
  app.kubernetes.io/instance: {{ $root.Release.Name }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
{{- end }}

{{/* This one takes the root alone. */}}
{{- define "emberbox.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "emberbox.pod" -}}
{{- $root := index . 0 -}}
serviceAccountName: emberbox-{{ index . 1 }}
enableServiceLinks: false
tolerations: {{ toJson (get $root.Values (index . 1)).tolerations }}
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "emberbox.container" -}}
{{- $root := index . 0 -}}
{{- $probes := $root.Values.probes -}}
name: {{ index . 1 }}
image: {{ include "emberbox.image" $root | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- range list "readinessProbe" "livenessProbe" }}
{{ . }}:
  httpGet: {path: {{ eq . "livenessProbe" | ternary "/healthz" "/readyz" }}, port: metrics}
  periodSeconds: {{ $probes.periodSeconds }}
  timeoutSeconds: {{ $probes.timeoutSeconds }}
  failureThreshold: {{ eq . "livenessProbe" | ternary (div $probes.patienceSeconds $probes.periodSeconds | max 3) 3 }}
{{- end }}
{{- end }}

{{/* The part of a Deployment that the operator and the gateway share, up to its one container. */}}
{{- define "emberbox.deployment" -}}
{{- $root := index . 0 -}}
{{- $own := get $root.Values (index . 1) -}}
{{- if gt (int $own.replicas) 1 -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "emberbox.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "emberbox.selector" . | nindent 6 }}
---
{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "emberbox.metadata" . | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  {{- if $own.hostNetwork }}
  # A second pod would find its ports taken.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
  selector:
    matchLabels:
      {{- include "emberbox.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "emberbox.selector" . | nindent 8 }}
    spec:
      {{- include "emberbox.pod" . | nindent 6 }}
      {{- if $own.hostNetwork }}
      hostNetwork: true
      {{- end }}
      nodeSelector: {{ merge (dict "kubernetes.io/arch" "amd64") ($own.nodeSelector | default dict) | toJson }}
      # Root on a node can read this pod's keys, so prefer nodes that run no guests.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference: {matchExpressions: [{key: emberbox.dev/sandboxes, operator: DoesNotExist}]}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "emberbox.selector" . | nindent 14 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - {{ include "emberbox.container" . | indent 10 | trim }}
          resources: {{ toJson ($own.resources | default dict) }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
{{- end }}

{{- define "emberbox.flags" -}}
{{- $root := index . 0 -}}
- --agent-timeout={{ $root.Values.agentTimeoutSeconds }}
- --log-format={{ $root.Values.logFormat }}
- --metrics-address=
- --metrics-port={{ (get $root.Values (index . 1)).metricsPort }}
{{- end }}

{{/* The bucket's settings for the operator or the agent, as JSON. */}}
{{- define "emberbox.bucket" -}}
{{- $bucket := (index . 0).Values.bucket -}}
{{- $settings := dict -}}
{{- range $name, $value := pick $bucket "url" "endpoint" "region" "authority" -}}
{{- if $value }}{{ $_ := set $settings $name $value }}{{ end -}}
{{- end -}}
{{- if (get $bucket (index . 1)).secretName }}{{ $_ := set $settings "credentials" "/run/bucket" }}{{ end -}}
{{- toJson $settings -}}
{{- end }}
