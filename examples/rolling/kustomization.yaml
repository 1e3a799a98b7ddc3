# A set that follows its template: each edit of template.yaml gives both a new name.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [set.yaml, template.yaml]
components: [component]
configMapGenerator:
- name: site
  files: [template.yaml]
