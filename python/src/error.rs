//! The library's errors as Python's own exceptions, and its warnings as Python's.

use std::io::ErrorKind;

use pyo3::exceptions::{PyOSError, PyRuntimeWarning, PyValueError};
use pyo3::prelude::*;

pub fn exception(py: Python<'_>, error: stackslice::Error) -> PyErr {
    let message = error.to_string();
    let with_code = |code: i32| {
        // `OSError` picks its subclass by the code, but given one it also puts `[Errno 2]` before the message.
        let exception = py.get_type::<PyOSError>().call1((code, ""))?.get_type().call1((&message,))?;
        exception.setattr("errno", code).map(|()| PyErr::from_value(exception))
    };
    match (error.raw_os_error(), error.kind()) {
        (Some(code), _) => with_code(code).unwrap_or_else(|failure| failure),
        (None, ErrorKind::InvalidInput | ErrorKind::InvalidData) => PyValueError::new_err(message),
        (None, kind) => std::io::Error::new(kind, message).into(),
    }
}

pub fn warn_of_damage(py: Python<'_>, recording: &stackslice::Recording) -> PyResult<()> {
    let warn = |text| py.import("warnings")?.call_method1("warn", (text, py.get_type::<PyRuntimeWarning>())).map(drop);
    recording.warnings().into_iter().try_for_each(warn)
}
