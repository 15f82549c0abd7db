//! The tests' Python, inside a container.

use crate::support::oci::Bundle;
use crate::support::tool;

impl Bundle<'_> {
    /// Makes `tool("python/bin/python")` run in the container, at the same path.
    pub fn add_python(&mut self) -> &mut Self {
        let (folder, python) = (tool("python"), tool("python/bin/python"));
        self.rootfs.add_program(&python, python.to_str().unwrap());
        self.bind(&folder, folder.to_str().unwrap(), &["ro"])
    }
}
