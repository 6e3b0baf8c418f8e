#!/bin/sh
# Usage: make-certificates.sh FOLDER
# Makes FOLDER/scheduler, FOLDER/worker and FOLDER/client, each with ca.pem, cert.pem and key.pem.
# The authority's key is thrown away, so nobody can add to them. They last a year.
set -eu
folder=${1:?Give a folder for the certificates, which must not exist yet.}
umask 077
mkdir "$folder"
cd "$folder"
trap 'rm -f ca.key ca.pem' EXIT

make_certificate() {
    openssl req -x509 -days 365 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 "$@"
}

make_certificate -subj "/CN=dcq authority" -keyout ca.key -out ca.pem \
    -addext "keyUsage=critical,keyCertSign"
for role in scheduler worker client; do
    mkdir "$role"
    cp ca.pem "$role"
    make_certificate -subj "/CN=dcq $role" -keyout "$role/key.pem" -out "$role/cert.pem" \
        -CA ca.pem -CAkey ca.key \
        -addext "basicConstraints=critical,CA:FALSE" -addext "extendedKeyUsage=serverAuth,clientAuth"
done
echo "Give each machine only its own folder in $folder."
