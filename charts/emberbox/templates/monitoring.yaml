{{- $own := .Values.monitoring }}
{{- $metadata := dict "name" "emberbox" "namespace" .Release.Namespace "labels" $own.labels }}
{{- if $own.serviceMonitor }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "emberbox.metadata" (list . "metrics") | nindent 2 }}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: emberbox}
  ports: [{name: metrics, port: 9447, targetPort: metrics}]
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ toJson $metadata }}
spec:
  selector:
    matchLabels:
      {{- include "emberbox.selector" (list . "metrics") | nindent 6 }}
  podTargetLabels: [app.kubernetes.io/component]
  endpoints:
    - port: metrics
      # Keep a sandbox's `namespace` label, which Prometheus would replace with the agent's.
      honorLabels: true
      {{- with $own.tokenSecretName }}
      authorization: {credentials: {name: {{ quote . }}, key: token}}
      {{- end }}
{{- end }}
{{- if $own.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ toJson $metadata }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $own.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: emberbox-dashboard, namespace: {{ .Release.Namespace }}, labels: {grafana_dashboard: "1"}}
data:
  emberbox.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
