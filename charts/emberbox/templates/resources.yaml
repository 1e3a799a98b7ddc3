{{- /* Not in crds/, which Helm never upgrades. Removing a CRD would delete every sandbox, so they are kept,
and with them the policies that guard them. */}}
{{- range list "sandboxes.emberbox.dev" "checkpoints.emberbox.dev" "sandboxsets.emberbox.dev" "sandboxvolumes.emberbox.dev" "orphans.emberbox.dev" "access" }}
{{- range printf "files/%s.yaml" . | $.Files.Get | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- $_ := set $object.metadata "annotations" (dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false,Prune=false") }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
