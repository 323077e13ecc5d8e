# One row of a command sweep: row.sh NAME FOLDER. It writes to the ledger as a task does.
set -eu
export LC_ALL=C
began=$EPOCHREALTIME

note() {
    printf '{"at": %s, "event": "%s", "pid": %s, "section": "%s", "worker": "%s", "task": "%s", "began": %s, "slow": true}\n' \
        "$EPOCHREALTIME" "$2" $$ "$CHAOS_SECTION" "$CHAOS_WORKER" "$1" "$began" >>"$CHAOS_LEDGER"
}

note "$1" start
echo "$1" >>"$2/answer" # twice, if two attempts were to share a folder
sleep 0.3
echo "$1"
note "$1" end
