{{- $operator := list . "operator" }}
{{- include "emberbox.deployment" $operator }}
          command:
            - emberbox-operator
            - --identity=/run/identity
            - --issue-certificates={{ .Values.certificateLifetime }}
            - --lease-seconds={{ .Values.operator.leaseSeconds }}
            - --moves-per-node={{ .Values.operator.movesPerNode }}
            - {{ printf "--guard-image=%s" (include "emberbox.image" .) | quote }}
            {{- include "emberbox.flags" $operator | nindent 12 }}
            {{- range $name, $value := .Values.operator.limits }}
            {{- if ne (toString $value) "" }}
            - --{{ kebabcase $name }}={{ $value }}
            {{- end }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.operator.metricsPort }}}
          volumeMounts:
            - {name: identity, mountPath: /run/identity}
      volumes:
        - {name: identity, emptyDir: {medium: Memory, sizeLimit: 1Mi}}
