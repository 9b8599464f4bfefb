# Prometheus alert rules for `tuiwatch export`. See docs/reference/metrics.md.
groups:
  - name: tuiwatch
    rules:
      - alert: GpuOutOfMemory
        expr: increase(tuiwatch_gpu_ooms_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A job ran out of memory on GPU {{ $labels.gpu }} of {{ $labels.instance }}"
      - alert: GpuNotAnswering
        expr: tuiwatch_gpu_state{state="ok"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} is stale, lost or failing"
      - alert: GpuHardwareFault
        expr: tuiwatch_gpu_xids{source="hardware"} > 0 or tuiwatch_findings{kind="ecc"} > 0
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ if $labels.xid }}Xid {{ $labels.xid }}{{ else }}ECC error{{ end }}
            on GPU {{ $labels.gpu }} of {{ $labels.instance }}
      - alert: JobInTrouble
        expr: tuiwatch_findings{kind=~"stalled|rank-behind|leak|near-cap"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.kind }}: PID {{ $labels.pid }} on {{ $labels.instance }}"
      - alert: GpuMemoryWasted
        expr: tuiwatch_findings{kind=~"idle-holder|orphaned-memory"} > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.kind }} on GPU {{ $labels.gpu }} of {{ $labels.instance }}"
      - alert: TuiwatchBlind
        expr: >-
          tuiwatch_sample_success == 0 or tuiwatch_driver_up == 0
          or time() - tuiwatch_sample_timestamp_seconds > 300 or up{job="tuiwatch"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No current GPU readings from {{ $labels.instance }}"
