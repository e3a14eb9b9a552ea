"""Exits with 0 if this container's server is alive."""

import http.client
import os
import ssl
import sys

host = os.environ.get("TENSORWIRE_HOST", "").strip(" []")
host = "127.0.0.1" if host in ("", "0.0.0.0", "::") else host
port = int(os.environ.get("TENSORWIRE_PORT") or 8470)
if os.environ.get("TENSORWIRE_TLS_CERT"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # the certificate is for another name
    connection = http.client.HTTPSConnection(host, port, context=context)
else:
    connection = http.client.HTTPConnection(host, port)
connection.request("GET", "/healthz")
sys.exit(connection.getresponse().status != 200)
