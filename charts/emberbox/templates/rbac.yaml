{{- range $name, $roles := .Files.Get "files/rules.yaml" | fromYaml }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  {{- if eq $name "emberbox-operator" }}
  annotations: {{ toJson $.Values.bucket.operator.serviceAccountAnnotations }}
  {{- end }}
{{- range $kind, $rules := $roles }}
{{- $metadata := eq $kind "Role" | ternary (dict "name" $name "namespace" $.Release.Namespace) (dict "name" $name) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules:
  {{- toYaml $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}]
{{- end }}
{{- end }}
---
# The gateway reads the front proxy's CA, to recognise requests from the API server.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: emberbox-gateway, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: extension-apiserver-authentication-reader}
subjects: [{kind: ServiceAccount, name: emberbox-gateway, namespace: {{ .Release.Namespace }}}]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: emberbox-agent
  namespace: {{ .Release.Namespace }}
  annotations: {{ toJson .Values.bucket.agent.serviceAccountAnnotations }}
automountServiceAccountToken: false
