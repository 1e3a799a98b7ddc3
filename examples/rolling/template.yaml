apiVersion: emberbox.dev/v1alpha1
kind: Checkpoint
metadata: {name: site}
spec:
  source:
    template:
      image: emberbox.local/busybox
      resources: {memory: 128Mi, disk: 256Mi}
      setup: ["mkdir /www && echo hello > /www/index.html"]
      command: [httpd, -f, -h, /www]
      restartPolicy: Always
      readinessProbe: {tcpSocket: {port: 80}}
