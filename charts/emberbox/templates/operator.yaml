{{- $operator := list . "operator" }}
{{- $bucket := .Values.bucket }}
{{- $credentials := and $bucket.url $bucket.operator.secretName }}
{{- include "emberbox.deployment" $operator }}
          command:
            - emberbox-operator
            - --identity=/run/identity
            - --issue-certificates={{ .Values.certificateLifetime }}
            - --lease-seconds={{ .Values.operator.leaseSeconds }}
            - --moves-per-node={{ .Values.operator.movesPerNode }}
            - {{ printf "--guard-image=%s" (include "emberbox.image" .) | quote }}
            {{- include "emberbox.flags" $operator | nindent 12 }}
            {{- if $bucket.url }}
            - {{ printf "--bucket=%s" (include "emberbox.bucket" $operator) | quote }}
            - --bucket-grace={{ $bucket.grace }}
            - --root-key=/run/root-key/keys
            - --programs=/opt/emberbox/firecracker
            {{- end }}
            {{- range $name, $value := .Values.operator.limits }}
            {{- if ne (toString $value) "" }}
            - --{{ kebabcase $name }}={{ $value }}
            {{- end }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.operator.metricsPort }}}
          volumeMounts:
            - {name: identity, mountPath: /run/identity}
            {{- if $bucket.url }}
            - {name: root-key, mountPath: /run/root-key, readOnly: true}
            {{- end }}
            {{- if $credentials }}
            - {name: bucket, mountPath: /run/bucket, readOnly: true}
            {{- end }}
      volumes:
        - {name: identity, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
        {{- if $bucket.url }}
        # Optional, so that a missing Secret shows in `emberbox doctor` and stops nothing else.
        {{- $rootKey := required "bucket.url needs a bucket.rootKeySecretName" $bucket.rootKeySecretName }}
        - {name: root-key, secret: {secretName: {{ quote $rootKey }}, optional: true}}
        {{- end }}
        {{- with $credentials }}
        - {name: bucket, secret: {secretName: {{ quote . }}, optional: true}}
        {{- end }}
