FROM emberbox.local/busybox
WORKDIR /site
COPY index.html .
HEALTHCHECK CMD wget -qO- localhost:8000
CMD ["httpd", "-f", "-p", "8000"]
