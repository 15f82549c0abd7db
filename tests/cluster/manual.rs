//! The commands of `docs/engines/kubernetes.md`, as they stand there.

use serde_json::json;

use crate::CUDA_NORM;
use crate::cluster::{Cluster, eventually};
use crate::support::{Run, source};

#[test]
fn the_manual_leads_from_nothing_to_a_canary_and_the_fleet() {
    let blocks = include_str!("../../docs/engines/kubernetes.md").split("```sh\n").skip(1);
    let blocks: Vec<&str> = blocks.map(|rest| rest.split("```").next().unwrap()).collect();
    // The image is built when the cluster is made, and the last is for a node without the chart.
    let [_build, install, status, events, plan, namespace, pool, fleet, remove, _systemd] = blocks[..] else {
        panic!("the page has other commands now");
    };
    let mut cluster = Cluster::with_any_values();
    cluster.uninstall();
    let run = |block: &str| {
        let mut shell = cluster.command("sh");
        shell.args(["-ec", &format!("cd \"$0\"\n{block}")]).arg(source(""));
        let stdout = shell.env("REGISTRY", "localhost").env("POD", "audited").ok().stdout;
        eventually("the old pod has gone", || cluster.service_pods().len() <= 1);
        stdout
    };
    let is_adjusted = |name, namespace| {
        cluster.run(name, json!({"metadata": {"namespace": namespace}}), json!({})).contains(CUDA_NORM)
    };
    cluster.kubectl("create namespace ml-staging").exits(0);

    run(install);
    assert!(run(status).contains("connected to containerd"));
    assert!(!is_adjusted("audited", "default"));
    cluster.event("audited", "WouldApply", "audit mode, would apply flashinfer-cuda-norm");
    assert!(run(events).contains("pod/audited"));
    let shown = run(plan);
    assert!(
        ["default/audited/main", CUDA_NORM, "1 GPU container running"].iter().all(|it| shown.contains(it)),
        "{shown}"
    );

    run(namespace);
    assert_eq!([is_adjusted("staged", "ml-staging"), is_adjusted("still-audited", "default")], [true, false]);
    run(pool);
    assert!(is_adjusted("in-pool", "default"));
    run(fleet);
    // Outside the pool, and so under the fleet's mode.
    cluster.kubectl("label node node pool-").exits(0);
    eventually("the fleet's pod has taken over", || {
        let pods = cluster.service_pods();
        pods.len() == 1
            && pods[0]["metadata"]["labels"]["app.kubernetes.io/component"] == "nvidia"
            && crate::health::is_ready(&pods[0])
    });

    // The annotation comes too late for the pod, whose container restarts when it sees a file.
    let script = "env; echo started; until [ -e /dev/shm/end ]; do sleep 0.2; done; rm /dev/shm/end";
    assert!(cluster.run("live", json!({}), json!({"command": ["sh", "-c", script]})).contains(CUDA_NORM));
    cluster.kubectl("annotate pod live gpuhook/disable=all").exits(0);
    cluster.kubectl("exec live -- touch /dev/shm/end");
    eventually("it has restarted", || cluster.kubectl("get pod live -o jsonpath={..restartCount}").stdout == "1");
    assert!(cluster.log("live").contains(CUDA_NORM));

    run(remove);
    cluster.kubectl("delete pod -n ml-staging staged").exits(0);
    cluster.await_service_pods(0);
}
