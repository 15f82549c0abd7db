//! Bundles under runc and crun.
