#!/bin/sh
# Slurm's TaskProlog: points each task at the service, with its user's token.
#
# It runs as the user, and Slurm obeys what it prints. Keep each token in a file that only its user
# can read. A prolog that fails would cancel the task, so this one always exits 0.
folder=${GPUPATH_CONFIG:-/etc/gpupath}

if service=$(cat "$folder/url") && token=$(cat "$folder/tokens/$(id -un)"); then
  echo "export GPUPATH_SERVICE=$service"
  echo "export GPUPATH_TOKEN=$token"
  [ ! -r "$folder/ca.pem" ] || echo "export GPUPATH_CA_FILE=$folder/ca.pem"
fi 2>/dev/null
exit 0
