{{- $gateway := list . "gateway" }}
{{- $own := .Values.gateway }}
{{- if lt (list (int $own.port) (int $own.publicPort) (int $own.metricsPort) | uniq | len) 3 }}
{{- fail "gateway.port, gateway.publicPort and gateway.metricsPort must differ" }}
{{- end }}
{{- include "emberbox.deployment" $gateway }}
          command:
            - emberbox-gateway
            - --identity=/run/identity
            - --serving=/run/serving
            - --shared-agent-certificate
            - --address=
            - --port={{ $own.port }}
            - --wake-timeout={{ $own.wakeTimeoutSeconds }}
            {{- include "emberbox.flags" $gateway | nindent 12 }}
            {{- if $own.publicUrl }}
            - --public-url={{ $own.publicUrl }}
            - --public-port={{ $own.publicPort }}
            - {{ print "--base-image=" $own.baseImage | quote }}
            - --token-key=/run/tokens/key
            - --answer-timeout={{ $own.answerTimeoutSeconds }}
            {{- end }}
          # Keep serving until the Service has stopped sending requests to this pod.
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          ports:
            - {name: api, containerPort: {{ $own.port }}}
            - {name: public, containerPort: {{ $own.publicPort }}}
            - {name: metrics, containerPort: {{ $own.metricsPort }}}
          volumeMounts:
            - {name: identity, mountPath: /run/identity, readOnly: true}
            - {name: serving, mountPath: /run/serving, readOnly: true}
            - {name: tokens, mountPath: /run/tokens, readOnly: true}
      # The operator makes these Secrets.
      volumes:
        - {name: identity, secret: {secretName: emberbox-gateway}}
        - {name: serving, secret: {secretName: emberbox-gateway-serving}}
        - {name: tokens, secret: {secretName: emberbox-tokens}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "emberbox.metadata" $gateway | nindent 2 }}
spec:
  selector:
    {{- include "emberbox.selector" $gateway | nindent 4 }}
  ports:
    - {name: api, port: 443, targetPort: api}
    {{- if $own.publicUrl }}
    - {name: public, port: 80, targetPort: public}
    {{- end }}
---
# The operator fills in caBundle, and keeps it up to date.
apiVersion: apiregistration.k8s.io/v1
kind: APIService
metadata: {name: v1alpha1.connect.emberbox.dev}
spec:
  group: connect.emberbox.dev
  version: v1alpha1
  groupPriorityMinimum: 100
  versionPriority: 100
  service: {namespace: {{ .Release.Namespace }}, name: emberbox-gateway, port: 443}
{{- if $own.ingress.enabled }}
{{- $host := (required "gateway.ingress needs gateway.publicUrl" $own.publicUrl | urlParse).hostname }}
{{- $hosts := list $host (printf "*.%s" $host) }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "emberbox.metadata" $gateway | nindent 2 }}
  annotations: {{ toJson ($own.ingress.annotations | default dict) }}
spec:
  {{- with $own.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $own.ingress.tlsSecretName }}
  tls: [{hosts: {{ toJson $hosts }}, secretName: {{ quote . }}}]
  {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: emberbox-gateway, port: {name: public}}}}
    {{- end }}
{{- end }}
