; The thread pool. It needs only libc and pthreads.
;
; A kernel is two functions, and runs as phases, one after another.
; `plan(block, pointers, phase, out)` stores a phase's number of tasks and a guess at their cost in cycles, then the
; number of phases, the bytes of the workspace that they share, and how many zeroed words the phase's threads share.
; `work(block, pointers, worker, threads, phase, workspace)` runs on each thread, and takes tasks through `krn_claim`.
; Each thread starts in a share of its own, so that repeated launches find their data in its cache, and then helps in
; the others. The caller never waits for a thread that has not begun, so a busy machine only makes a launch serial.

; plan, work
%kernel = type { ptr, ptr }
; 0 work, 1 block, 2 pointers, 3 threads, 4 tasks in a claim, 5 shares, 6 cancelled, 7 merge lock,
; 8 `interrupted(context)` or null, 9 its context, 10 the clock tick in which it was last called, 11 phase,
; 12 workspace, 13 the zeroed words, 14 how many threads are not the pool's: the caller, and any of OpenMP's
%job = type { ptr, ptr, ptr, i64, i64, ptr, i64, i64, ptr, ptr, i64, i64, ptr, ptr, i64 }
; tasks, cost, phases, bytes, words
%planned = type { i64, double, i64, i64, i64 }
; 0 job, 1 number, 2 shares found empty
%worker = type { ptr, i64, i64 }
; next task, end; alone in its pair of cache lines
%share = type { i64, i64, [14 x i64] }

; The job's serial number from bit 32 up, whether threads may join it in bit 31, and how many are in it below.
@gate = internal global i64 0, align 128
@current = internal global ptr null
@taken = internal global i64 0, align 128
@wanted = internal global i64 1
@started = internal global i64 0
@sleepers = internal global i64 0, align 128
; Pages share these locks, each of which has a cache line.
@page.locks = internal global [1024 x [8 x i64]] zeroinitializer, align 64
@mutex = internal global [128 x i8] zeroinitializer, align 64
@wakeup = internal global [128 x i8] zeroinitializer, align 64

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare void @llvm.x86.sse2.pause()
declare void @llvm.aarch64.isb(i32)
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @usleep(i32)
declare i32 @gettimeofday(ptr, ptr)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.fptosi.sat.i64.f64(double)

; Before the first launch, and in the child after a fork, which has none of the threads.
define void @krn_reset() {
  store i64 0, ptr @gate
  store i64 0, ptr @taken
  store i64 0, ptr @started
  store i64 0, ptr @sleepers
  store ptr null, ptr @openmp.parallel
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
  ret void
}

define void @krn_set_threads(i64 %count) {
  store atomic i64 %count, ptr @wanted monotonic, align 8
  ret void
}

; One turn of a wait. Now and then it offers the core to another thread, which may be the one that is waited for.
define internal void @relax(i64 %turn) {
  %phase = and i64 %turn, 63
  %yields = icmp eq i64 %phase, 63
  br i1 %yields, label %yield, label %pause
yield:
  call i32 @sched_yield()
  ret void
pause:
  call void $PAUSE
  ret void
}

; Whether the launch must stop. The caller's thread asks `interrupted` about every 65 ms.
define i1 @krn_poll(ptr %worker) {
entry:
  %job = load ptr, ptr %worker
  %cancelled.at = getelementptr %job, ptr %job, i64 0, i32 6
  %number.at = getelementptr %worker, ptr %worker, i64 0, i32 1
  %number = load i64, ptr %number.at
  %interrupted.at = getelementptr %job, ptr %job, i64 0, i32 8
  %interrupted = load ptr, ptr %interrupted.at
  %is.caller = icmp eq i64 %number, 0
  %can.ask = icmp ne ptr %interrupted, null
  %watches = and i1 %is.caller, %can.ask
  br i1 %watches, label %clock, label %answer
clock:
  %now = call i64 @microseconds()
  %tick = lshr i64 %now, 16
  %tick.at = getelementptr %job, ptr %job, i64 0, i32 10
  %last.tick = load i64, ptr %tick.at
  %same = icmp eq i64 %tick, %last.tick
  br i1 %same, label %answer, label %ticked
ticked:
  store i64 %tick, ptr %tick.at
  %first = icmp eq i64 %last.tick, 0
  br i1 %first, label %answer, label %ask
ask:
  %context.at = getelementptr %job, ptr %job, i64 0, i32 9
  %context = load ptr, ptr %context.at
  %stop = call i32 %interrupted(ptr %context)
  %stops = icmp ne i32 %stop, 0
  br i1 %stops, label %cancel, label %answer
cancel:
  store atomic i64 1, ptr %cancelled.at monotonic, align 8
  ret i1 true
answer:
  %cancelled = load atomic i64, ptr %cancelled.at monotonic, align 8
  %result = icmp ne i64 %cancelled, 0
  ret i1 %result
}

; The next tasks for a thread, as begin and end. They are equal when none is left.
define { i64, i64 } @krn_claim(ptr %worker) {
entry:
  %job = load ptr, ptr %worker
  %number.at = getelementptr %worker, ptr %worker, i64 0, i32 1
  %number = load i64, ptr %number.at
  %emptied.at = getelementptr %worker, ptr %worker, i64 0, i32 2
  %threads.at = getelementptr %job, ptr %job, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  %size.at = getelementptr %job, ptr %job, i64 0, i32 4
  %size = load i64, ptr %size.at
  %shares.at = getelementptr %job, ptr %job, i64 0, i32 5
  %shares = load ptr, ptr %shares.at
  %alone = icmp eq i64 %threads, 1
  br i1 %alone, label %own, label %search
own: ; without a locked instruction, which would be much of a tiny launch
  %own.end.at = getelementptr %share, ptr %shares, i64 0, i32 1
  %own.end = load i64, ptr %own.end.at
  %own.begin = load i64, ptr %shares
  %own.next = add i64 %own.begin, %size
  store i64 %own.next, ptr %shares
  %own.has.some = icmp ult i64 %own.begin, %own.end
  br i1 %own.has.some, label %check, label %none
search:
  %emptied = load i64, ptr %emptied.at
  %more = icmp slt i64 %emptied, %threads
  br i1 %more, label %look, label %none
look:
  %unwrapped = add i64 %number, %emptied
  %owner = urem i64 %unwrapped, %threads
  %next.at = getelementptr %share, ptr %shares, i64 %owner
  %end.at = getelementptr %share, ptr %shares, i64 %owner, i32 1
  %share.end = load i64, ptr %end.at
  %next = load atomic i64, ptr %next.at monotonic, align 8
  %has.some = icmp ult i64 %next, %share.end
  br i1 %has.some, label %take, label %empty
take:
  %claimed = atomicrmw add ptr %next.at, i64 %size monotonic
  %got = icmp ult i64 %claimed, %share.end
  br i1 %got, label %check, label %empty
empty:
  %one.more = add i64 %emptied, 1
  store i64 %one.more, ptr %emptied.at
  br label %search
check:
  %begin = phi i64 [ %own.begin, %own ], [ %claimed, %take ]
  %end = phi i64 [ %own.end, %own ], [ %share.end, %take ]
  %is.first = icmp eq i64 %begin, 0
  br i1 %is.first, label %give, label %poll
poll:
  %stop = call i1 @krn_poll(ptr %worker)
  br i1 %stop, label %none, label %give
give:
  %left = sub i64 %end, %begin
  %count = call i64 @llvm.smin.i64(i64 %left, i64 %size)
  %last = add i64 %begin, %count
  %half = insertvalue { i64, i64 } poison, i64 %begin, 0
  %range = insertvalue { i64, i64 } %half, i64 %last, 1
  ret { i64, i64 } %range
none:
  ret { i64, i64 } zeroinitializer
}

define internal void @take(ptr %lock) {
entry:
  br label %try
try:
  %turn = phi i64 [ 0, %entry ], [ %next.turn, %wait ]
  %held = atomicrmw xchg ptr %lock, i64 1 acquire
  %got = icmp eq i64 %held, 0
  br i1 %got, label %done, label %wait
wait:
  call void @relax(i64 %turn)
  %next.turn = add i64 %turn, 1
  br label %try
done:
  ret void
}

; The locks of a key's first and last page, which may be one. The lower comes first.
define internal { ptr, ptr } @locks_of(i64 %key) {
  %first = lshr i64 %key, 1
  %last = sub i64 %key, %first
  %a = and i64 %first, 1023
  %b = and i64 %last, 1023
  %low = call i64 @llvm.smin.i64(i64 %a, i64 %b)
  %high = call i64 @llvm.smax.i64(i64 %a, i64 %b)
  %low.at = getelementptr [8 x i64], ptr @page.locks, i64 %low
  %high.at = getelementptr [8 x i64], ptr @page.locks, i64 %high
  %one = insertvalue { ptr, ptr } poison, ptr %low.at, 0
  %both = insertvalue { ptr, ptr } %one, ptr %high.at, 1
  ret { ptr, ptr } %both
}

; Gives up the locks of one key, and then takes those of another; see llvm/locks.py.
define void @krn_trade_pages(i64 %held, i64 %wanted) {
entry:
  %holds = icmp ne i64 %held, 0
  br i1 %holds, label %give, label %free
give:
  %old = call { ptr, ptr } @locks_of(i64 %held)
  %old.low = extractvalue { ptr, ptr } %old, 0
  %old.high = extractvalue { ptr, ptr } %old, 1
  store atomic i64 0, ptr %old.low release, align 8
  %held.two = trunc i64 %held to i1
  br i1 %held.two, label %give.high, label %free
give.high:
  store atomic i64 0, ptr %old.high release, align 8
  br label %free
free:
  %wants = icmp ne i64 %wanted, 0
  br i1 %wants, label %take, label %done
take:
  %new = call { ptr, ptr } @locks_of(i64 %wanted)
  %new.low = extractvalue { ptr, ptr } %new, 0
  %new.high = extractvalue { ptr, ptr } %new, 1
  call void @take(ptr %new.low)
  %wants.two = trunc i64 %wanted to i1
  br i1 %wants.two, label %take.high, label %done
take.high:
  call void @take(ptr %new.high)
  br label %done
done:
  ret void
}

; Threads merge their private results one at a time. Returns the words that they have for that.
define ptr @krn_lock(ptr %worker) {
entry:
  %job = load ptr, ptr %worker
  %lock = getelementptr %job, ptr %job, i64 0, i32 7
  call void @take(ptr %lock)
  %words.at = getelementptr %job, ptr %job, i64 0, i32 13
  %words = load ptr, ptr %words.at
  ret ptr %words
}

define void @krn_unlock(ptr %worker) {
  %job = load ptr, ptr %worker
  %lock = getelementptr %job, ptr %job, i64 0, i32 7
  store atomic i64 0, ptr %lock release, align 8
  ret void
}

define internal void @take_part(ptr %job, ptr %worker, i64 %number) {
  store ptr %job, ptr %worker
  %number.at = getelementptr %worker, ptr %worker, i64 0, i32 1
  store i64 %number, ptr %number.at
  %emptied.at = getelementptr %worker, ptr %worker, i64 0, i32 2
  store i64 0, ptr %emptied.at
  %work = load ptr, ptr %job
  %block.at = getelementptr %job, ptr %job, i64 0, i32 1
  %block = load ptr, ptr %block.at
  %pointers.at = getelementptr %job, ptr %job, i64 0, i32 2
  %pointers = load ptr, ptr %pointers.at
  %threads.at = getelementptr %job, ptr %job, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  %phase.at = getelementptr %job, ptr %job, i64 0, i32 11
  %phase = load i64, ptr %phase.at
  %workspace.at = getelementptr %job, ptr %job, i64 0, i32 12
  %workspace = load ptr, ptr %workspace.at
  call void %work(ptr %block, ptr %pointers, ptr %worker, i64 %threads, i64 %phase, ptr %workspace)
  ret void
}

define internal void @sleep_through(i64 %serial) {
entry:
  call i32 @pthread_mutex_lock(ptr @mutex)
  atomicrmw add ptr @sleepers, i64 1 seq_cst
  br label %look
look:
  %gate = load atomic i64, ptr @gate seq_cst, align 8
  %now = lshr i64 %gate, 32
  %same = icmp eq i64 %now, %serial
  br i1 %same, label %sleep, label %done
sleep:
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  br label %look
done:
  atomicrmw sub ptr @sleepers, i64 1 seq_cst
  call i32 @pthread_mutex_unlock(ptr @mutex)
  ret void
}

; A pool thread's life. Its number, from 1, comes as the pointer.
define internal ptr @serve(ptr %argument) {
entry:
  %worker = alloca %worker
  %number = ptrtoint ptr %argument to i64
  br label %look
look:
  %seen = phi i64 [ 0, %entry ], [ %seen, %spin ], [ %seen, %sleep ], [ %seen, %join ], [ %serial, %fresh ], [ %serial, %leave ]
  %turn = phi i64 [ 0, %entry ], [ %next.turn, %spin ], [ 0, %sleep ], [ 0, %join ], [ 0, %fresh ], [ %rested, %leave ]
  %gate = load atomic i64, ptr @gate monotonic, align 8
  %serial = lshr i64 %gate, 32
  %is.new = icmp ne i64 %serial, %seen
  br i1 %is.new, label %fresh, label %idle
idle:
  %patient = icmp slt i64 %turn, 4096
  br i1 %patient, label %spin, label %sleep
spin:
  call void @relax(i64 %turn)
  %next.turn = add i64 %turn, 1
  br label %look
sleep:
  call void @sleep_through(i64 %seen)
  br label %look
fresh:
  %open = and i64 %gate, 2147483648
  %is.open = icmp ne i64 %open, 0
  br i1 %is.open, label %join, label %look
join:
  %with.me = add i64 %gate, 1
  %attempt = cmpxchg ptr @gate, i64 %gate, i64 %with.me acquire monotonic
  %joined = extractvalue { i64, i1 } %attempt, 1
  br i1 %joined, label %inside, label %look
inside:
  %job = load ptr, ptr @current
  %threads.at = getelementptr %job, ptr %job, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  %borrowed.at = getelementptr %job, ptr %job, i64 0, i32 14
  %borrowed = load i64, ptr %borrowed.at
  %has.share = icmp slt i64 %number, %threads
  %is.free = icmp sge i64 %number, %borrowed
  %needed = and i1 %has.share, %is.free
  br i1 %needed, label %run, label %leave
run:
  call void @take_part(ptr %job, ptr %worker, i64 %number)
  br label %leave
leave:
  %rested = select i1 %needed, i64 0, i64 4096
  atomicrmw sub ptr @gate, i64 1 release
  br label %look
}

; If the system refuses a thread, the others take its share.
define internal void @start_threads(i64 %threads) {
entry:
  %thread = alloca i64
  %attributes = alloca [128 x i8], align 16
  br label %count
count:
  %started = load i64, ptr @started
  %number = add i64 %started, 1
  %short = icmp slt i64 %number, %threads
  br i1 %short, label %start, label %done
start:
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 8388608)
  %argument = inttoptr i64 %number to ptr
  %error = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr @serve, ptr %argument)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %made = icmp eq i32 %error, 0
  br i1 %made, label %keep, label %done
keep:
  %handle = load i64, ptr %thread
  call i32 @pthread_detach(i64 %handle)
  store i64 %number, ptr @started
  br label %count
done:
  ret void
}

define internal void @open_gate(ptr %job, i64 %threads, i64 %borrowed) {
entry:
  %borrowed.at = getelementptr %job, ptr %job, i64 0, i32 14
  store i64 %borrowed, ptr %borrowed.at
  store ptr %job, ptr @current
  atomicrmw add ptr @gate, i64 6442450944 seq_cst ; the next serial number, open
  %sleepers = load atomic i64, ptr @sleepers seq_cst, align 8
  %any = icmp ne i64 %sleepers, 0
  %needs.more = icmp sgt i64 %threads, %borrowed
  %wakes = and i1 %any, %needs.more
  br i1 %wakes, label %wake, label %done
wake:
  call i32 @pthread_mutex_lock(ptr @mutex)
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  br label %done
done:
  ret void
}

define internal void @close_gate(ptr %worker) {
entry:
  atomicrmw sub ptr @gate, i64 2147483648 monotonic
  br label %look
look:
  %turn = phi i64 [ 0, %entry ], [ %next.turn, %spin ], [ %turn, %sleep ]
  %gate = load atomic i64, ptr @gate acquire, align 8
  %inside = and i64 %gate, 2147483647
  %over = icmp eq i64 %inside, 0
  br i1 %over, label %done, label %wait
wait:
  %patient = icmp slt i64 %turn, 65536
  br i1 %patient, label %spin, label %sleep
spin:
  call void @relax(i64 %turn)
  %next.turn = add i64 %turn, 1
  br label %look
sleep:
  call i32 @usleep(i32 100)
  call i1 @krn_poll(ptr %worker)
  br label %look
done:
  ret void
}

; A launch is offered a thread for each 20,000 cycles. While another launch has the pool, it runs on its caller's alone.
define internal i64 @take_threads(i64 %tasks, double %cost) {
entry:
  %wanted = load atomic i64, ptr @wanted monotonic, align 8
  %worth.real = fdiv double %cost, 20000.0
  %worth = call i64 @llvm.fptosi.sat.i64.f64(double %worth.real)
  %useful = call i64 @llvm.smin.i64(i64 %worth, i64 %tasks)
  %threads = call i64 @llvm.smin.i64(i64 %useful, i64 %wanted)
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %try, label %alone
try:
  %held = atomicrmw xchg ptr @taken, i64 1 acquire
  %got = icmp eq i64 %held, 0
  br i1 %got, label %pooled, label %alone
pooled:
  call void @start_threads(i64 %threads)
  ret i64 %threads
alone:
  ret i64 1
}

; A claim is a 64th of a share, but from 4,000 to 100,000 cycles' worth.
define internal i64 @claim_size(i64 %tasks, double %cost, i64 %threads) {
  %tasks.real = sitofp i64 %tasks to double
  %per.cycle = fdiv double %tasks.real, %cost
  %least.real = fmul double %per.cycle, 4000.0
  %least = call i64 @llvm.fptosi.sat.i64.f64(double %least.real)
  %most.real = fmul double %per.cycle, 100000.0
  %most = call i64 @llvm.fptosi.sat.i64.f64(double %most.real)
  %pieces = mul i64 %threads, 64
  %piece = sdiv i64 %tasks, %pieces
  %alone = icmp eq i64 %threads, 1
  %fair = select i1 %alone, i64 %tasks, i64 %piece
  %raised = call i64 @llvm.smax.i64(i64 %fair, i64 %least)
  %capped = call i64 @llvm.smin.i64(i64 %raised, i64 %most)
  %size = call i64 @llvm.smax.i64(i64 %capped, i64 1)
  ret i64 %size
}

define internal void @deal(ptr %shares, i64 %tasks, i64 %threads) {
entry:
  %each = sdiv i64 %tasks, %threads
  %spare = srem i64 %tasks, %threads
  br label %share
share:
  %number = phi i64 [ 0, %entry ], [ %next.number, %share ]
  %begin = phi i64 [ 0, %entry ], [ %end, %share ]
  %gets.spare = icmp slt i64 %number, %spare
  %extra = zext i1 %gets.spare to i64
  %count = add i64 %each, %extra
  %end = add i64 %begin, %count
  %next.at = getelementptr %share, ptr %shares, i64 %number
  store i64 %begin, ptr %next.at
  %end.at = getelementptr %share, ptr %shares, i64 %number, i32 1
  store i64 %end, ptr %end.at
  %next.number = add i64 %number, 1
  %more = icmp slt i64 %next.number, %threads
  br i1 %more, label %share, label %done
done:
  ret void
}

; `shared` has what is the same in all phases. Returns as `krn_launch` does.
define internal i32 @run_phase(%job %shared, i64 %phase, i64 %tasks, double %cost, i64 %count) {
entry:
  %job = alloca %job, align 64
  %worker = alloca %worker, align 64
  %only.share = alloca %share, align 64
  %work = extractvalue %job %shared, 0
  %address = ptrtoint ptr %work to i64
  %key = add i64 %address, %phase
  %is.small = fcmp olt double %cost, 40000.0
  br i1 %is.small, label %small, label %large
small: ; one claim, and none of the divisions
  store i64 0, ptr %only.share
  %only.end.at = getelementptr %share, ptr %only.share, i64 0, i32 1
  store i64 %tasks, ptr %only.end.at
  br label %dealt
large:
  %offered = call i64 @take_threads(i64 %tasks, double %cost)
  %has.pool = icmp sgt i64 %offered, 1
  %is.short = fcmp olt double %cost, 1.0e6
  %may.limit = and i1 %has.pool, %is.short
  br i1 %may.limit, label %short, label %deal
short:
  %short.limit = call i64 @limit_of(i64 %key)
  %now = call i64 @microseconds()
  br label %deal
deal:
  %limit = phi i64 [ %offered, %large ], [ %short.limit, %short ]
  %start.time = phi i64 [ 0, %large ], [ %now, %short ]
  %team = call i64 @llvm.smin.i64(i64 %offered, i64 %limit)
  %claim = call i64 @claim_size(i64 %tasks, double %cost, i64 %team)
  %team.shares = alloca %share, i64 %team, align 128
  call void @deal(ptr %team.shares, i64 %tasks, i64 %team)
  br label %dealt
dealt:
  %threads = phi i64 [ 1, %small ], [ %team, %deal ]
  %most = phi i64 [ 1, %small ], [ %offered, %deal ]
  %started = phi i64 [ 0, %small ], [ %start.time, %deal ]
  %size = phi i64 [ %tasks, %small ], [ %claim, %deal ]
  %shares = phi ptr [ %only.share, %small ], [ %team.shares, %deal ]
  %words = alloca i64, i64 %count, align 64
  %has.words = icmp ne i64 %count, 0
  br i1 %has.words, label %clear, label %start
clear:
  %bytes = shl i64 %count, 3
  call void @llvm.memset.p0.i64(ptr %words, i8 0, i64 %bytes, i1 false)
  br label %start
start:
  %job.3 = insertvalue %job %shared, i64 %threads, 3
  %job.4 = insertvalue %job %job.3, i64 %size, 4
  %job.5 = insertvalue %job %job.4, ptr %shares, 5
  %job.13 = insertvalue %job %job.5, ptr %words, 13
  %job.11 = insertvalue %job %job.13, i64 %phase, 11
  store %job %job.11, ptr %job
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %pooled, label %alone
alone:
  call void @take_part(ptr %job, ptr %worker, i64 0)
  br label %ran
pooled:
  %borrowed = call i64 @borrowed_threads()
  call void @open_gate(ptr %job, i64 %threads, i64 %borrowed)
  %has.team = icmp sgt i64 %borrowed, 1
  br i1 %has.team, label %on.team, label %on.pool
on.team:
  call void @run_on_team(ptr %job)
  br label %ran
on.pool:
  call void @take_part(ptr %job, ptr %worker, i64 0)
  call void @close_gate(ptr %worker)
  br label %ran
ran:
  %is.timed = icmp ne i64 %started, 0
  br i1 %is.timed, label %note, label %noted
note:
  %ended = call i64 @microseconds()
  %micros = sub i64 %ended, %started
  %is.cut = icmp slt i64 %threads, %most
  call void @note_phase(i64 %key, i64 %threads, i1 %is.cut, double %cost, i64 %micros)
  br label %noted
noted:
  %holds.pool = icmp sgt i64 %most, 1
  br i1 %holds.pool, label %give, label %report
give:
  store atomic i64 0, ptr @taken release, align 8
  br label %report
report:
  %cancelled.at = getelementptr %job, ptr %job, i64 0, i32 6
  %cancelled = load i64, ptr %cancelled.at
  %was.cancelled = icmp ne i64 %cancelled, 0
  %reached = load i64, ptr %shares
  %nobody.worked = icmp eq i64 %reached, 0
  %failure = select i1 %nobody.worked, i32 2, i32 0
  %status = select i1 %was.cancelled, i32 1, i32 %failure
  ret i32 %status
}

; Returns 0, or 1 if `interrupted` stopped the launch, or 2 if there was no memory for it.
define i32 @krn_launch(ptr %kernel, ptr %block, ptr %pointers, ptr %interrupted, ptr %context) {
entry:
  %planned = alloca %planned
  %cost.at = getelementptr %planned, ptr %planned, i64 0, i32 1
  %phases.at = getelementptr %planned, ptr %planned, i64 0, i32 2
  %bytes.at = getelementptr %planned, ptr %planned, i64 0, i32 3
  %plan = load ptr, ptr %kernel
  call void %plan(ptr %block, ptr %pointers, i64 0, ptr %planned)
  %phases = load i64, ptr %phases.at
  %bytes = load i64, ptr %bytes.at
  %needs.room = icmp ne i64 %bytes, 0
  br i1 %needs.room, label %allocate, label %begin
allocate:
  %room = call ptr @aligned_alloc(i64 64, i64 %bytes)
  %got = icmp ne ptr %room, null
  br i1 %got, label %begin, label %no.room
no.room:
  ret i32 2
begin:
  %workspace = phi ptr [ null, %entry ], [ %room, %allocate ]
  %work.at = getelementptr %kernel, ptr %kernel, i64 0, i32 1
  %work = load ptr, ptr %work.at
  %job.0 = insertvalue %job zeroinitializer, ptr %work, 0
  %job.1 = insertvalue %job %job.0, ptr %block, 1
  %job.2 = insertvalue %job %job.1, ptr %pointers, 2
  %job.8 = insertvalue %job %job.2, ptr %interrupted, 8
  %job.9 = insertvalue %job %job.8, ptr %context, 9
  %shared = insertvalue %job %job.9, ptr %workspace, 12
  br label %look
look:
  %phase = phi i64 [ 0, %begin ], [ %next, %plan.next ]
  %tasks = load i64, ptr %planned
  %has.tasks = icmp sgt i64 %tasks, 0
  br i1 %has.tasks, label %run, label %ended
run:
  %cost = load double, ptr %cost.at
  %words.at = getelementptr %planned, ptr %planned, i64 0, i32 4
  %words = load i64, ptr %words.at
  %outcome = call i32 @run_phase(%job %shared, i64 %phase, i64 %tasks, double %cost, i64 %words)
  br label %ended
ended:
  %status = phi i32 [ 0, %look ], [ %outcome, %run ]
  %next = add i64 %phase, 1
  %more = icmp slt i64 %next, %phases
  %fine = icmp eq i32 %status, 0
  %goes.on = and i1 %more, %fine
  br i1 %goes.on, label %plan.next, label %done
plan.next:
  call void %plan(ptr %block, ptr %pointers, i64 %next, ptr %planned)
  br label %look
done:
  br i1 %needs.room, label %free, label %return
free:
  call void @free(ptr %workspace)
  br label %return
return:
  ret i32 %status
}
