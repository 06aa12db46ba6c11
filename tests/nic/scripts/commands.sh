# In the guest of labs/softroce.sh: the commands as an operator would give them.
set -eu
export GPUPATH_NIC_TOKEN=0123456789abcdef
peer="--device rxe1 --peer 127.0.0.1"

gpupath nic check --json check.json
gpupath nic search --loopback --budget 120 --json search.json
gpupath nic isolate --loopback --budget 120 --json isolate.json

gpupath nic agent --device rxe2 2>agent.log &
timeout 120 sh -c 'until grep -qs listening agent.log; do sleep 1; done'
gpupath nic search $peer --budget 60 --json clean.json
tc qdisc add dev w1 root netem loss 2%
gpupath nic search $peer --budget 120 --json lossy.json
tc qdisc replace dev w1 root netem rate 2mbit limit 100000
gpupath nic search $peer --budget 30 --baseline clean.json --json narrow.json
tc qdisc del dev w1 root

# A controller that is killed in mid-trial.
gpupath nic search $peer &
timeout 120 sh -c 'until rdma resource show qp link rxe2/1 | grep -q gpupath; do :; done'
kill -9 $!
timeout 30 sh -c 'while rdma resource show qp | grep -q gpupath; do sleep 1; done'
