# A web server with a count in RAM. It is paused after 15 s without a request, and the next one wakes it:
#   curl "$(kubectl sandbox url counter 8000 /cgi-bin/count)"
apiVersion: emberbox.dev/v1alpha1
kind: Sandbox
metadata: {name: counter}
spec:
  source: {image: emberbox.local/busybox}
  resources: {memory: 128Mi, disk: 64Mi}
  files:
    - path: /srv/cgi-bin/count
      mode: "0755"
      content: |
        #!/bin/sh
        until mkdir /dev/shm/turn 2> /dev/null; do sleep 0.01; done
        echo >> /dev/shm/visits; count=$(wc -l < /dev/shm/visits); rmdir /dev/shm/turn
        printf 'Content-Type: text/plain\r\n\r\n%s\n' "$count"
  command: [httpd, -f, -p, "8000", -h, /srv]
  readinessProbe: {tcpSocket: {port: 8000}}
  ttl: {duration: 15s}
  network:
    egress: {allowInternetAccess: false}
    ingress: {autoResume: true}
