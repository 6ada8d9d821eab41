{{- /* examples/kubernetes/vsysfs.yaml gives the reason for each setting that it shares with this. */ -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "vsysfs.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "vsysfs.labels" . | nindent 6 }}
  updateStrategy:
    {{- /* The API server refuses `rollingUpdate` beside OnDelete. */}}
    {{- $strategy := .Values.updateStrategy }}
    {{- toYaml (ternary (pick $strategy "type") $strategy (eq $strategy.type "OnDelete")) | nindent 4 }}
  template:
    metadata:
      labels:
        {{- include "vsysfs.labels" . | nindent 8 }}
        {{- range $key, $value := omit (.Values.podLabels | default dict) "app.kubernetes.io/name" "app.kubernetes.io/instance" }}
        {{ $key | quote }}: {{ $value | quote }}
        {{- end }}
      annotations:
        {{- /* So that a new policy rolls the pods. */}}
        checksum/policy: {{ include (print .Template.BasePath "/configmap.yaml") . | sha256sum | quote }}
        {{- range $key, $value := .Values.podAnnotations }}
        {{ $key | quote }}: {{ $value | quote }}
        {{- end }}
    spec:
      hostPID: true
      hostNetwork: true
      automountServiceAccountToken: false
      {{- with include "vsysfs.serviceAccount" . }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: 120
      {{- range $key := list "priorityClassName" "affinity" "nodeSelector" "tolerations" "imagePullSecrets" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: vsysfs
          {{- $repository := required "set image.repository to where you pushed the image" .Values.image.repository }}
          {{- if .Values.image.digest }}
          image: {{ printf "%s@%s" $repository .Values.image.digest | quote }}
          {{- else }}
          image: {{ printf "%s:%v" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          {{- end }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [vsysfs, serve, --nri, --take-over, --on-stop, detach, --policy, /etc/vsysfs/policy.yaml]
          {{- $args := toStrings .Values.extraArgs }}
          {{- if .Values.metrics.enabled }}
          {{- /* No `ports`: on the host's network, the scheduler would keep a new pod from joining the old one. */}}
          {{- $args = concat (list "--metrics" (printf "[$(NODE_ADDRESS)]:%v" .Values.metrics.port)) $args }}
          env:
            - name: NODE_ADDRESS
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          {{- end }}
          {{- with $args }}
          args: {{ toJson . }}
          {{- end }}
          securityContext:
            privileged: true
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          readinessProbe:
            exec:
              command: [vsysfs, status, --own]
            periodSeconds: 10
            timeoutSeconds: 30
          livenessProbe:
            exec:
              command: [vsysfs, status]
            initialDelaySeconds: 60
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 3
          terminationMessagePath: /tmp/termination-log
          volumeMounts:
            - {name: dev, mountPath: /dev}
            - {name: runtime, mountPath: /run/vsysfs}
            - {name: nri, mountPath: /var/run/nri}
            - {name: policy, mountPath: /etc/vsysfs, readOnly: true}
      volumes:
        - name: dev
          hostPath: {path: /dev}
        - name: runtime
          hostPath: {path: /run/vsysfs, type: DirectoryOrCreate}
        - name: nri
          hostPath: {path: {{ .Values.nriFolder | quote }}, type: DirectoryOrCreate}
        - name: policy
          configMap: {name: {{ .Release.Name | quote }}}
