# The label holder's daily job. It needs:
# - an image with tf_labelguard and your model.py;
# - the claim "conversions", whose folder window/ holds the day's Parquet parts;
# - kubectl create secret generic labelguard-active --from-file=tls.crt --from-file=tls.key --from-file=ca.crt
# Run the first day without --warm-start.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: labelguard-active  # It holds the key and the account. Back it up whole.
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: labelguard-active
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
          labels: {app: labelguard-active}
          annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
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
                - active
                - /data/window
                - --id=id
                - --label=bought
                - --model=model.py:build
                - --cut=deep,wide
                - --match=intersect
                - --warm-start
                - --out=/var/lib/labelguard
                - --listen=0.0.0.0:7000
                - --peer=platform.example
                - --cert=/etc/labelguard/tls.crt
                - --key=/etc/labelguard/tls.key
                - --ca=/etc/labelguard/ca.crt
                - --timeout=3600
                - --prometheus=0.0.0.0:9464
                - --json-lines=/var/lib/labelguard/leaks.jsonl
              ports:
                - {name: grpc, containerPort: 7000}
                - {name: metrics, containerPort: 9464}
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
              persistentVolumeClaim: {claimName: labelguard-active}
            - name: data
              persistentVolumeClaim: {claimName: conversions, readOnly: true}
            - name: tls
              secret: {secretName: labelguard-active, defaultMode: 288}  # 0440
---
# Only the gRPC port leaves the cluster. The metrics come from true labels, so keep them from the partner.
apiVersion: v1
kind: Service
metadata:
  name: labelguard-active
spec:
  type: LoadBalancer
  selector: {app: labelguard-active}
  ports:
    - {name: grpc, port: 7000, targetPort: grpc}
