{{- /* Node agents are on their nodes' network, which no NetworkPolicy covers. */}}
{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- range $component := list "operator" "gateway" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "emberbox.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "emberbox.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: {{ (get $.Values $component).metricsPort }}}]
      {{- with $policy.metricsFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- if eq $component "gateway" }}
    # Only the API server has a certificate for this port, and its addresses are not known here.
    - ports: [{port: {{ $.Values.gateway.port }}}]
    {{- if $.Values.gateway.publicUrl }}
    - ports: [{port: {{ $.Values.gateway.publicPort }}}]
      {{- with $policy.publicFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
