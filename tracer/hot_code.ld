/* Lays the functions that run for each op or each step side by side. The program's own code pushes them out of the
 * processor's caches between two ops, and the fewer pages they take, the sooner they are back.
 * The patterns match mangled names. One that matches nothing costs only speed.
 */
SECTIONS {
  .text.hot_code : {
    /* The hook. */
    *(.text._Z*NextKernel3For* .text._Z*NoteView* .text._Z*Route[CD][12]* .text._ZN8nanhound10SessionFor*)
    *(.text._Z*ActiveSession* .text._Z*Sp_counted_base*_M_releaseEv .text._Z*Tracer8IsPaused* .text._Z*IsCapturingOn*)
    *(.text._Z*BorrowedValues* .text._ZN8nanhound9TraceCall* .text._Z*4Call*TraceCompute* .text._Z*BoxedKernelclE*)
    *(.text._Z*4Call*TraceAllocation* .text._Z*TraitsOf* .text._Z*MonitoredSession6tracer* .text._Z*Watcher6tracer*)
    *(.text._Z*MonitoredSession5Begin* .text._Z*MonitoredSession3End* .text._Z*Session14NoteAllocation*)
    *(.text._Z*SharedList* .text._Z*asIntArrayRefSlowOpt*)

    /* Sites. */
    *(.text._Z*CaptureContext* .text._Z*CaptureStack* .text._Z*PythonStackKey* .text._Z*RememberNode* .text._Z*5NodesEv)
    *(.text._Z*NoteAutogradNode* .text._Z*CallModule* .text._Z*module_api4IdOf* .text._Z*module_api6Invoke*)
    *(.text._Z*CalleeOf* .text._Z*ModuleCall*)

    /* The step log. */
    *(.text._Z*Watcher5Begin* .text._Z*Watcher3End* .text._Z*Watcher4Logs* .text._Z*Watcher7Guarded*)
    *(.text._Z*Watcher7Prepare* .text._Z*Watcher12BeforeWrites* .text._Z*Watcher14NoteAllocation*)
    *(.text._Z*GilAwareMutex* .text._ZN*8nanhound12StepStorages[0-9]* .text._Z*HasElements* .text._Z*MixScalar*)
    *(.text._Z*MustNotHold* .text._Z*Pool8Allocate* .text._Z*raw_hash_set*FlatHashMapPolicyIPKN3c1011StorageImplEj*)
    *(.text._ZN3c10*intrusive_ptr*reset_* .text._ZN3c1013intrusive_ptr*retain_* .text._ZN3c106IValue7destroy*)
    *(.text._ZN3c106IValueC[12]* .text._ZNK3c106Scalar?to* .text._ZN3c106SymInt* .text._ZN3c104ListI[lb]EC[12]*)
    *(.text._Z*7CanScan* .text._Z*VaryingAccessTo* .text._Z*callUnboxedKernelFunction* .text._Z*4Call*TraceView*)
    *(.text._Z*StepLog*Add* .text._Z*StepLog12BeforeWrites* .text._Z*RegionIfAny* .text._Z*Generator[OS]*)

    /* Each signature's part of the hook. */
    *(.text._ZN3c104impl28wrap_kernel_functor_unboxed_*)
    *(.text._ZN4absl*InvokeObject*UnboxedKernel*)
    *(SORT(.text._ZNK8nanhound*UnboxedKernel*))

    /* For each step. */
    *(.text._Z*StepChecks* .text._Z*Watcher* .text._Z*MonitoredSession* .text._Z*optimizer_api* .text._Z*loop_api*)
    *(.text._Z*EarlyCheck* .text._Z*UpdateMeter* .text._Z*Readings* .text._Z*7History* .text._Z*InstabilityFinder*)

    /* For each op that is traced in full. */
    *(.text._Z*Tracer5Begin* .text._Z*Tracer3End* .text._Z*Tracer7Guarded* .text._Z*Tracer5NewOp*)
    *(.text._Z*Tracer6Append* .text._ZN*8nanhound4Pool* .text._Z*MakeShared*)
    *(.text._ZNSt23_Sp_counted_ptr_inplace*PoolAllocator*)
    *(.text._ZN8nanhound2OpD* .text._ZN*8nanhound14StorageVersion* .text._ZN8nanhound12StorageTable2Of*)
    *(.text._ZN8nanhound11HeldStorage* .text._Z*DescribeTensor* .text._Z*8NewValue* .text._Z*UndoWriter4Hold*)
    *(.text._ZN8nanhound18DefaultStreamScope* .text._Z*13CurrentStream* .text._Z*NextSequenceNumber*)
    *(.text._Z*FailureAnalyzer8BeforeOp* .text._Z*FailureAnalyzer7AfterOp* .text._Z*BadGradients6Follow*)
    *(.text._Z*DamageDetector9HoldsSome* .text._Z*DamageDetector9OnSettled* .text._Z*DamageDetector9OnEvicted*)
    *(.text._Z*8Promotes* .text._Z*OnlySpreads* .text._Z*IsListOfTensors* .text._Z*IsSafeToKeep* .text._Z*6Region2Of*)
    *(.text._ZNSt5deque*nanhound2Op*emplace_back* .text._Z*inlined_vector_internal7Storage*nanhound5Value*)
    *(.text._ZN*8nanhound8Recorder* .text._ZZN8nanhound8Recorder* .text._ZN*8nanhound6Window*)
    *(.text._ZN*8nanhound9ScanQueue* .text._ZN*8nanhound12StorageState* .text._Z*RestoreForScan* .text._Z*OnLaunch*)
  }
}
INSERT BEFORE .text;
