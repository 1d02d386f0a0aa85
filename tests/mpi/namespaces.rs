//! Two machines, as far as MPI can tell: two network namespaces with host names of their own, joined by a cable.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::job::{Ended, mpirun};

/// Runs in the first namespace. It makes the second, runs the job, and prints the bytes that came over the cable.
/// Both namespaces end with their last process, and neither has a way out.
const NETWORK: &str = r#"set -eu
hostname first
unshare --net --uts sh -c 'hostname second; exec sleep 1000' >/dev/null 2>&1 &
export SECOND=$!
trap 'kill $SECOND' EXIT
until [ "$(nsenter --target $SECOND --uts hostname)" = second ]; do sleep 0.1; done
ip link add cable type veth peer name cable netns $SECOND
up='ip link set lo up; ip address add 10.0.0.$0/24 dev cable; ip link set cable up'
sh -ec "$up" 1
nsenter --target $SECOND --net sh -ec "$up" 2
"$@"
awk '$1 == "cable:" { print "received", $2 }' /proc/net/dev >&2
"#;

/// Stands in for `ssh`, whose first argument is the host.
const AGENT: &str = "#!/bin/sh\nshift\nexec nsenter --target \"$SECOND\" --net --uts sh -c \"$*\"\n";

pub fn a_gate_passes_over_tcp() {
    let folder = tempfile::tempdir().unwrap();
    let agent = folder.path().join("agent");
    fs::write(&agent, AGENT).unwrap();
    fs::set_permissions(&agent, fs::Permissions::from_mode(0o755)).unwrap();

    let inside = ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c", NETWORK, "network"];
    let options = format!(
        "--host 10.0.0.1:1,10.0.0.2:1 --mca plm_rsh_agent {} --mca pml ob1 --mca btl self,tcp \
         --mca btl_tcp_if_include cable --mca oob_tcp_if_include cable",
        agent.display()
    );
    let gate = "gate fixtures/tiny-llama --goldens goldens/tiny-llama --tensor-parallel 2 --json";
    let ended = Ended::of(&mut mpirun(&inside, &options, &[gate; 2]));
    ended.passes_on(2);
    let received = ended.stderr.rsplit("received ").next().unwrap().trim().parse::<u64>().unwrap();
    assert!(received > ended.json()["stats"]["bytes_to_peers"].as_u64().unwrap(), "{received}");
}
