#!/bin/sh
# Usage: node.sh CERTIFICATES scheduler [DASK OPTIONS]
#        node.sh CERTIFICATES worker tls://SCHEDULER:8786 [DASK OPTIONS]
# CERTIFICATES is this role's folder from make-certificates.sh. Every port that other machines can reach
# demands a certificate. Dashboards have no login, so they listen on loopback unless an option says otherwise.
set -eu
certificates=${1:?Give the folder of certificates.}
role=${2:?Give the role: scheduler or worker.}
shift 2
dashboard=0
if [ "$role" = scheduler ]; then
    dashboard=8787
    set -- --preload dcq_dask.viz.dashboard "$@"
fi
export DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=True
exec dask "$role" --protocol tls --dashboard-address "127.0.0.1:$dashboard" \
    --tls-ca-file "$certificates/ca.pem" --tls-cert "$certificates/cert.pem" \
    --tls-key "$certificates/key.pem" "$@"
