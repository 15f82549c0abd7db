//! What a way in can deliver to one container.

/// Each `Err` says why not, and what would work.
#[derive(Clone, Debug)]
pub struct Reach {
    pub way: &'static str,
    /// It sets variables itself. Otherwise the preload library must.
    pub sets_variables: bool,
    pub arguments: Result<(), String>,
    /// Where the payload can be mounted.
    pub folder: Result<&'static str, String>,
    /// Whether it can mount on `/etc/ld.so.preload`. `None` for a way that has no need to.
    pub preload_file: Option<Result<(), String>>,
    /// The lists, such as `PYTHONPATH`, that it cannot add to, each with the reason.
    pub fixed_lists: Vec<(&'static str, &'static str)>,
    /// It writes to the container's stderr itself. Otherwise the preload library must.
    pub prints_warnings: bool,
    /// Why the container's first program will miss what the library does.
    pub caveat: Option<String>,
}

impl Reach {
    /// Whether files can be mounted and be of use.
    pub fn files(&self) -> Result<&'static str, &str> {
        match (&self.folder, &self.preload_file) {
            (Err(why), _) => Err(why),
            (_, Some(Err(why))) if !self.sets_variables => Err(why),
            (Ok(folder), _) => Ok(folder),
        }
    }

    pub fn has_preload_file(&self) -> bool {
        self.files().is_ok() && self.preload_file == Some(Ok(()))
    }
}
