#!/usr/bin/env bash
# A Ray head on this machine, with token authentication. Ctrl-C ends it.
# Further arguments go to `ray start`.
set -euo pipefail
export RAY_AUTH_MODE=token RAY_worker_niceness=0
export RAY_JOB_STOP_WAIT_TIME_S=${RAY_JOB_STOP_WAIT_TIME_S:-150}  # time for a last save

token=${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}
if [[ ! -s $token ]]; then
  mkdir -p "$(dirname "$token")"
  (umask 077 && python -c 'import secrets; print(secrets.token_hex(32), end="")' >"$token")
fi

set -m  # without job control, all that the head starts would ignore SIGINT
ray start --head --block --disable-usage-stats --metrics-export-port=8080 "$@" &
trap "kill $!" HUP INT TERM
status=0
wait $! || status=$?
wait

# Ray leaves the file with the head's address, and `ray.init()` would try that for many minutes.
python -c '
import ray
if ray._private.utils.read_ray_address() not in ray._private.services.find_gcs_addresses():
    ray._common.utils.reset_ray_address()'
exit $status
