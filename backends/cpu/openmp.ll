; Runs a phase on an OpenMP runtime's threads; see openmp.py. They take the place of the pool's first threads.

; `GOMP_parallel`, `omp_get_max_threads` and `omp_get_thread_num`. The first is null while no runtime is borrowed.
@openmp.parallel = internal global ptr null
@openmp.size = internal global ptr null
@openmp.number = internal global ptr null

; The size of the caller's team, or 1 if it is not to be used. A team runs whole, since a smaller one ends the others.
define internal i64 @borrowed_threads() {
entry:
  %parallel = load atomic ptr, ptr @openmp.parallel acquire, align 8
  %has.team = icmp ne ptr %parallel, null
  br i1 %has.team, label %ask, label %none
ask:
  %size.of = load ptr, ptr @openmp.size
  %size.narrow = call i32 %size.of()
  %size = sext i32 %size.narrow to i64
  %wanted = load atomic i64, ptr @wanted monotonic, align 8
  %fits = icmp sle i64 %size, %wanted
  %result = select i1 %fits, i64 %size, i64 1
  ret i64 %result
none:
  ret i64 1
}

define internal void @run_on_team(ptr %job) {
  %parallel = load ptr, ptr @openmp.parallel
  call void %parallel(ptr @as_member, ptr %job, i32 0, i32 0)
  ret void
}

; The caller waits at the gate and not at the team's barrier, where it could not be interrupted.
define internal void @as_member(ptr %job) {
entry:
  %worker = alloca %worker, align 64
  %number.of = load ptr, ptr @openmp.number
  %number.narrow = call i32 %number.of()
  %number = sext i32 %number.narrow to i64
  %is.caller = icmp eq i64 %number, 0
  br i1 %is.caller, label %lead, label %look
lead:
  call void @take_part(ptr %job, ptr %worker, i64 0)
  call void @close_gate(ptr %worker)
  ret void
look:
  %threads.at = getelementptr %job, ptr %job, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  %needed = icmp slt i64 %number, %threads
  br i1 %needed, label %join, label %done
join:
  %gate = atomicrmw add ptr @gate, i64 1 acquire
  %open = and i64 %gate, 2147483648
  %is.open = icmp ne i64 %open, 0
  br i1 %is.open, label %run, label %leave
run:
  call void @take_part(ptr %job, ptr %worker, i64 %number)
  br label %leave
leave:
  atomicrmw sub ptr @gate, i64 1 release
  br label %done
done:
  ret void
}
