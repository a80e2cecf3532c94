; Launching from Python. This text follows pool.ll in one module.

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()

; Runs Python's signal handlers. The exception that one raises stays set until the launch has returned.
define internal i32 @handler_raised(ptr %state.at) {
entry:
  %state = load ptr, ptr %state.at
  %raised.before = icmp eq ptr %state, null
  br i1 %raised.before, label %stop, label %check
check:
  call void @PyEval_RestoreThread(ptr %state)
  %status = call i32 @PyErr_CheckSignals()
  call ptr @PyEval_SaveThread()
  %raised = icmp ne i32 %status, 0
  br i1 %raised, label %stop, label %go.on
stop:
  store ptr null, ptr %state.at
  ret i32 1
go.on:
  ret i32 0
}

; Called with the GIL, which it releases for the launch.
define i32 @krn_launch_from_python(ptr %kernel, ptr %block, ptr %pointers) {
  %state.at = alloca ptr
  %state = call ptr @PyEval_SaveThread()
  store ptr %state, ptr %state.at
  %status = call i32 @krn_launch(ptr %kernel, ptr %block, ptr %pointers, ptr @handler_raised, ptr %state.at)
  call void @PyEval_RestoreThread(ptr %state)
  ret i32 %status
}

; The same for a program's function; see host_code.py.
define i32 @krn_run_from_python(ptr %program, ptr %words) {
  %state.at = alloca ptr
  %state = call ptr @PyEval_SaveThread()
  store ptr %state, ptr %state.at
  %stop = call i32 %program(ptr %words, ptr @krn_launch, ptr @handler_raised, ptr %state.at)
  call void @PyEval_RestoreThread(ptr %state)
  ret i32 %stop
}
