apiVersion: emberbox.dev/v1alpha1
kind: Checkpoint
metadata: {name: site-v1}
spec:
  source:
    template:
      image: emberbox.local/busybox
      resources: {memory: 128Mi, disk: 256Mi}
      setup:
      - mkdir -p /srv/site
      - echo hello > /srv/site/index.html
      # A random value in RAM stands for a slow start-up. Every sandbox from this template has the same one.
      command:
      - sh
      - -c
      - |
        cat /proc/sys/kernel/random/uuid > /dev/shm/warmed
        ln -sf /dev/shm/warmed /srv/site/warmed
        exec httpd -f -p 8000 -h /srv/site
      readinessProbe: {httpGet: {port: 8000, path: /warmed}, timeoutSeconds: 30}
