//! The service and containerd going away, with real pods.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rustix::process::Signal;
use serde_json::json;

use crate::CUDA_NORM;
use crate::node::{Node, VERSIONS, has_line, wait_for_registrations, workload};
use crate::support::containerd::{IMAGE, wait_until};
use crate::support::cri::{Pod, wait_for_image};

/// Starts a pod, and says whether it was adjusted.
fn start_pod(node: &Node, name: &str) -> bool {
    let container = Pod::run(&node.containerd, name, json!({})).start("main", workload("one", &[]));
    has_line(&container.logs_with("started"), CUDA_NORM)
}

#[test]
fn no_pod_fails_when_the_service_is_killed_in_the_middle_of_50_starts() {
    for version in VERSIONS {
        let node = Node::new(version, "b200-nvlink");
        let mut service = node.start_service("nri");
        let (started, adjusted) = (AtomicUsize::new(0), AtomicUsize::new(0));
        std::thread::scope(|scope| {
            for kubelet in 0..5 {
                let (node, started, adjusted) = (&node, &started, &adjusted);
                scope.spawn(move || {
                    for number in 0..10 {
                        adjusted.fetch_add(start_pod(node, &format!("pod-{kubelet}-{number}")).into(), SeqCst);
                        started.fetch_add(1, SeqCst);
                    }
                });
            }
            for count in 1..=20 {
                wait_until("another pod has started", || started.load(SeqCst) >= count);
            }
            // Held first, so that it dies with a request unanswered.
            service.signal(Signal::STOP);
            std::thread::sleep(std::time::Duration::from_secs(1));
            service.stop(Signal::KILL);
        });
        assert_eq!(started.into_inner(), 50);
        let adjusted = adjusted.into_inner();
        assert!((20..50).contains(&adjusted), "{adjusted} were adjusted under {version:?}");

        let _service = node.start_service("again");
        assert!(start_pod(&node, "after"));
    }
}

#[test]
fn after_a_containerd_restart_the_next_pod_is_adjusted() {
    for version in VERSIONS {
        let mut node = Node::new(version, "b200-nvlink");
        let service = node.start_service("nri");
        assert!(start_pod(&node, "before"));
        node.containerd.start();
        wait_for_registrations(&service, 2);
        wait_for_image(&node.containerd, IMAGE);
        assert!(start_pod(&node, "after"), "{version:?}");
    }
}
