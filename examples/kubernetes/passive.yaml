# A partner's daily job. It needs:
# - an image with tf_labelguard and your model.py;
# - the claim "impressions", whose folder window/ holds the day's Parquet parts;
# - kubectl create secret generic labelguard-passive --from-file=tls.crt --from-file=tls.key --from-file=ca.crt
# Run the first day without --warm-start. This side has no labels, and so no leak to report: watch the Job's
# status, such as kube_job_status_failed of kube-state-metrics.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: labelguard-passive  # It holds this side's weights and keys. Back it up whole.
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: labelguard-passive
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 6  # The same command resumes.
      activeDeadlineSeconds: 82800
      template:
        metadata:
          labels: {app: labelguard-passive}
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            fsGroup: 65534
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: party
              image: labelguard-daily:1
              command: [labelguard]
              args:
                - party
                - passive
                - /data/window
                - --id=id
                - --model=model.py:build
                - --cut=deep,wide
                - --match=intersect
                - --warm-start
                - --out=/var/lib/labelguard
                - --connect=advertiser.example:7000
                - --peer=advertiser.example
                - --cert=/etc/labelguard/tls.crt
                - --key=/etc/labelguard/tls.key
                - --ca=/etc/labelguard/ca.crt
                - --timeout=3600
                - --json=/var/lib/labelguard/result.json
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {memory: 8Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: state, mountPath: /var/lib/labelguard}
                - {name: data, mountPath: /data, readOnly: true}
                - {name: tls, mountPath: /etc/labelguard, readOnly: true}
          volumes:
            - name: state
              persistentVolumeClaim: {claimName: labelguard-passive}
            - name: data
              persistentVolumeClaim: {claimName: impressions, readOnly: true}
            - name: tls
              secret: {secretName: labelguard-passive, defaultMode: 288}  # 0440
