# A worker's life: install, run the job, report to the bucket, release the slice.
# The launcher sets the variables in capitals above this text.
cd "$(dirname "$0")" || exit
exec >>log 2>&1
export HOME=${HOME:-/root} PATH=$PATH:/snap/bin
worker=${HOSTNAME%%.*}
worker=${worker##*-}
poll=${PRM_POLL_SECONDS:-30}
grace=${PRM_GRACE_SECONDS:-300}

persist() { for _ in 1 2 3 4 5; do "$@" && return; sleep "$poll"; done; false; }
copy() { gcloud storage cp "$1" "$2" --no-user-output-enabled --quiet; }
list() { gcloud storage ls "$FOLDER/" --quiet | sed 's|.*/||'; }
send_log() { tail -c 10000000 log >"$1" && copy "$1" "$FOLDER/log.$ATTEMPT.$worker"; }
release() {
  local command=(compute tpus queued-resources delete "$NAME" --force --async
    "--zone=$ZONE" "--project=$PROJECT" --quiet)
  gcloud "${command[@]}" || gcloud alpha "${command[@]}" # Older images have only the second.
}

run_job() {
  set -e
  persist copy "$FOLDER/code.tar.gz" code.tar.gz
  mkdir code && cd code && tar -xmzf ../code.tar.gz
  bash prm/launch/setup.sh || bash prm/launch/setup.sh || exit 1 # Downloads fail now and then.
  if [[ $SECRET ]]; then
    HF_TOKEN=$(gcloud secrets versions access latest "--secret=$SECRET" "--project=$PROJECT" --quiet)
    export HF_TOKEN
  fi
  export JAX_COMPILATION_CACHE_DIR=$CACHE PYTHONUNBUFFERED=1 PATH=$PWD/.venv/bin:$PATH
  exec "${JOB[@]}"
}

# Passes on a request to stop, and ends a job that hangs after another worker's has failed.
monitor() {
  local files stopping deadline
  trap exit TERM # Waits for an upload in progress, which must not land on top of the final log.
  while kill -0 "$job" 2>/dev/null; do
    send_log log.partial
    files=$(list)
    if [[ ! $stopping ]] && grep -qx stop <<<"$files"; then stopping=1 && kill -TERM "$job"; fi
    if grep -Eq "^exit\.$ATTEMPT\.[^.]+\.[1-9]" <<<"$files"; then
      ((SECONDS < ${deadline:=$((SECONDS + grace))})) || kill -KILL "$job"
    fi
    sleep "$poll" &
    wait $!
  done
}

if [[ -e started ]]; then
  echo "This worker has rebooted, so the other workers' jobs have lost it."
  status=75 ended=0
else
  touch started
  run_job &
  job=$!
  monitor &
  monitor=$!
  trap 'shutdown=1; kill -TERM "$job"' TERM
  wait "$job"
  status=$?
  if [[ $shutdown ]]; then # The signal interrupted that wait.
    wait "$job"
    status=75
  fi
  ended=$(date +%s%3N)
  kill "$monitor" 2>/dev/null
  wait "$monitor"
fi

echo "Worker $worker ended with status $status."
persist send_log log.final
echo "$status" >status
persist copy status "$FOLDER/exit.$ATTEMPT.$worker.$status.$ended"
[[ ! $KEEP ]] || exit 0

# The others may still be writing results or logs. One that has died never reports.
deadline=$((SECONDS + (status == 0 ? 12 : 2) * grace))
while ((SECONDS < deadline && $(list | grep -c "^exit\.$ATTEMPT\.") < HOSTS)); do sleep "$poll"; done
persist release
