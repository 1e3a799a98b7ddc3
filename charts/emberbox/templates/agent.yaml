{{- /* One DaemonSet for each size of node, since all of a DaemonSet's pods request the same. */}}
{{- $sizes := .Values.agent.sizes | default dict }}
{{- $shares := $sizes.shares | default dict }}
{{- range $size, $share := merge (dict "" .Values.agent.sandboxes) $shares }}
{{- with $ }}
{{- $agent := list . "agent" }}
{{- $own := .Values.agent }}
{{- $metadata := include "emberbox.metadata" $agent | fromYaml }}
{{- $selector := include "emberbox.selector" $agent | fromYaml }}
{{- if $size }}
{{- $plain := regexReplaceAll "[^a-z0-9]+" (lower $size) "-" | trunc 30 | trimAll "-" }}
{{- $_ := set $metadata "name" (printf "emberbox-agent-%s-%s" $plain (sha256sum $size | trunc 4)) }}
{{- $_ := set $selector "emberbox.dev/size" $size }}
{{- end }}
{{- $apiPort := 7447 }}
{{- $peerPort := 7448 }}
{{- if has (int $own.metricsPort) (list $apiPort $peerPort) }}
{{- fail (printf "agent.metricsPort cannot be %d, which the agent's API has" (int $own.metricsPort)) }}
{{- end }}
{{- $settings := dict
  "data" "/var/lib/emberbox" "identity" "/run/identity" "machineId" "/run/machine-id"
  "firecracker" "/opt/emberbox/firecracker" "guestKernel" "/opt/emberbox/guest"
  "registriesConf" "/etc/emberbox/registries.conf"
  "address" "" "metricsPort" $own.metricsPort "logFormat" .Values.logFormat
  "capacity" (dict "cpu" $share.cpu "memory" (printf "%dMi" (int $share.memoryMiB))) }}
{{- $tokenSecret := .Values.monitoring.tokenSecretName }}
{{- if $tokenSecret }}
{{- $_ := set $settings "metricsTokenFile" "/run/metrics/token" }}
{{- end }}
{{- $credentials := and .Values.bucket.url .Values.bucket.agent.secretName }}
{{- if .Values.bucket.url }}
{{- $_ := set $settings "bucket" (include "emberbox.bucket" $agent | fromJson) }}
{{- end }}
{{- $proxy := $own.proxy | default dict }}
{{- $files := dict "agent.json" (mergeOverwrite $settings ($own.settings | default dict) | toPrettyJson) "registries.conf" $own.registriesConf }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- toYaml $metadata | nindent 2 }}
data:
  {{- toYaml $files | nindent 2 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- toYaml $metadata | nindent 2 }}
spec:
  updateStrategy: {rollingUpdate: {maxUnavailable: 10%}}
  selector:
    matchLabels:
      {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- toYaml $selector | nindent 8 }}
      annotations:
        emberbox.dev/settings: {{ toJson $files | sha256sum | quote }}
        # A node needs its agent until its drain has ended.
        cluster-autoscaler.kubernetes.io/enable-ds-eviction: "false"
    spec:
      {{- include "emberbox.pod" $agent | nindent 6 }}
      automountServiceAccountToken: false
      # VMs leave the pod's cgroup and outlive it, so their processes and interfaces are the node's.
      hostPID: true
      hostNetwork: true
      # Use the node's resolvers, so that guests learn nothing from the cluster's.
      dnsPolicy: Default
      {{- with $own.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ $own.terminationGracePeriodSeconds }}
      nodeSelector: {{ merge (dict "emberbox.dev/sandboxes" "true") ($own.nodeSelector | default dict) | toJson }}
      {{- if $shares }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - key: {{ quote $sizes.label }}
                    operator: {{ empty $size | ternary "NotIn" "In" }}
                    values: {{ empty $size | ternary (keys $shares | sortAlpha) (list $size) | toJson }}
      {{- end }}
      containers:
        - {{ include "emberbox.container" $agent | indent 10 | trim }}
          command: [emberbox-agent, /etc/emberbox/agent.json]
          env:
            - {name: EMBERBOX_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            {{- range $name, $value := dict "HTTPS_PROXY" $proxy.httpsProxy "HTTP_PROXY" $proxy.httpProxy "NO_PROXY" $proxy.noProxy }}
            {{- if $value }}
            - {name: {{ $name }}, value: {{ replace "$" "$$" $value | quote }}}
            {{- end }}
            {{- end }}
          {{- with $proxy.secretName }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          ports:
            - {name: api, containerPort: {{ $apiPort }}}
            - {name: peers, containerPort: {{ $peerPort }}}
            - {name: metrics, containerPort: {{ $own.metricsPort }}}
          {{- $cpu := mul $share.cpu 1000 | add $own.overhead.milliCpu | printf "%dm" }}
          {{- $memory := add $share.memoryMiB $own.overhead.memoryMiB | printf "%dMi" }}
          resources:
            requests: {{ mergeOverwrite (dict "cpu" $cpu "memory" $memory) ($own.requests | default dict) | toJson }}
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0}
          volumeMounts:
            - {name: settings, mountPath: /etc/emberbox, readOnly: true}
            - {name: identity, mountPath: /run/identity, readOnly: true}
            - {name: machine-id, mountPath: /run/machine-id, readOnly: true}
            # The XFS pool must stay mounted from one pod to the next.
            - {name: data, mountPath: /var/lib/emberbox, mountPropagation: Bidirectional}
            - {name: devices, mountPath: /dev}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            # The agent asks systemd whether a SIGTERM means that the node is going down.
            - {name: dbus, mountPath: /run/dbus, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            {{- if $tokenSecret }}
            - {name: metrics-token, mountPath: /run/metrics, readOnly: true}
            {{- end }}
            {{- if $credentials }}
            - {name: bucket, mountPath: /run/bucket, readOnly: true}
            {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ quote $metadata.name }} }}
        - {name: identity, secret: {secretName: emberbox-agent}}
        - {name: machine-id, hostPath: {path: /etc/machine-id, type: File}}
        - {name: data, hostPath: {path: {{ quote $own.dataPath }}, type: DirectoryOrCreate}}
        - {name: devices, hostPath: {path: /dev, type: Directory}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup, type: Directory}}
        - {name: dbus, hostPath: {path: /run/dbus, type: DirectoryOrCreate}}
        - {name: xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
        {{- with $tokenSecret }}
        # Optional, so that the agent still starts if the token's Secret is missing.
        - {name: metrics-token, secret: {secretName: {{ quote . }}, optional: true}}
        {{- end }}
        {{- with $credentials }}
        - {name: bucket, secret: {secretName: {{ quote . }}, optional: true}}
        {{- end }}
{{- end }}
{{- end }}
{{- if hasPrefix "system-" .Values.agent.priorityClassName }}
---
# GKE admits pods of a critical priority class only where a quota names it.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "emberbox.metadata" (list . "agent") | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote .Values.agent.priorityClassName }}]}
{{- end }}
