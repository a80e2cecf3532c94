; Launching from Python. This text follows pool.ll in one module.

declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_SetObject(ptr, ptr)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i64 @PyList_Size(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyLong_AsVoidPtr(ptr)
declare void @Py_IncRef(ptr)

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

; A built-in function with METH_FASTCALL, as a call through ctypes would take a quarter of a small launch's time.
; It takes the block and a list of pointers. `self` has the kernel, None, and the class and text of the error for a lack
; of memory. It releases the GIL for the launch.
define ptr @krn_launch_from_python(ptr %self, ptr %arguments, i64 %count) {
entry:
  %state.at = alloca ptr
  %kernel.bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %kernel = call ptr @PyBytes_AsString(ptr %kernel.bytes)
  %block.bytes = load ptr, ptr %arguments
  %block = call ptr @PyBytes_AsString(ptr %block.bytes)
  %list.at = getelementptr ptr, ptr %arguments, i64 1
  %list = load ptr, ptr %list.at
  %length = call i64 @PyList_Size(ptr %list)
  %is.list = icmp sge i64 %length, 0
  br i1 %is.list, label %gather, label %failed
gather:
  %pointers = alloca ptr, i64 %length
  br label %look
look:
  %number = phi i64 [ 0, %gather ], [ %next, %take ]
  %more = icmp slt i64 %number, %length
  br i1 %more, label %take, label %launch
take:
  %item = call ptr @PyList_GetItem(ptr %list, i64 %number)
  %pointer = call ptr @PyLong_AsVoidPtr(ptr %item)
  %pointer.at = getelementptr ptr, ptr %pointers, i64 %number
  store ptr %pointer, ptr %pointer.at
  %next = add i64 %number, 1
  br label %look
launch:
  %state = call ptr @PyEval_SaveThread()
  store ptr %state, ptr %state.at
  %status = call i32 @krn_launch(ptr %kernel, ptr %block, ptr %pointers, ptr @handler_raised, ptr %state.at)
  call void @PyEval_RestoreThread(ptr %state)
  switch i32 %status, label %no.room [ i32 0, label %done  i32 1, label %failed ]
no.room:
  %class = call ptr @PyTuple_GetItem(ptr %self, i64 2)
  %text = call ptr @PyTuple_GetItem(ptr %self, i64 3)
  call void @PyErr_SetObject(ptr %class, ptr %text)
  br label %failed
failed:
  ret ptr null
done:
  %none = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  call void @Py_IncRef(ptr %none)
  ret ptr %none
}

; Runs a program's function without the GIL; see host_code.py.
define i32 @krn_run_from_python(ptr %program, ptr %words) {
  %state.at = alloca ptr
  %state = call ptr @PyEval_SaveThread()
  store ptr %state, ptr %state.at
  %stop = call i32 %program(ptr %words, ptr @krn_launch, ptr @handler_raised, ptr %state.at)
  call void @PyEval_RestoreThread(ptr %state)
  ret i32 %stop
}

define void @krn_borrow_threads(ptr %parallel, ptr %size, ptr %number) {
  store ptr %size, ptr @openmp.size
  store ptr %number, ptr @openmp.number
  store atomic ptr %parallel, ptr @openmp.parallel release, align 8
  ret void
}
