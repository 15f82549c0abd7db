//! Registering gpuhook with each engine.
