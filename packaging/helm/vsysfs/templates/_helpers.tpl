{{/* By the first label, the running daemon knows its successor, and leaves it the whole of /sys. */}}
{{- define "vsysfs.labels" -}}
app.kubernetes.io/name: vsysfs
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "vsysfs.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{- define "vsysfs.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (ternary .Release.Name "" .Values.serviceAccount.create) }}
{{- end }}

{{/* The site's policy, with what the values `audit`, `topology` and `skipNamespaces...` add. */}}
{{- define "vsysfs.policy" -}}
{{- $policy := deepCopy (.Values.policy | default dict) }}
{{- if kindIs "string" $policy }}
  {{- $policy = fromYaml $policy }}
  {{- with $policy.Error }}{{ fail (printf "policy: %s" .) }}{{ end }}
{{- end }}
{{- /* A policy has no fractions, so this was text, and Helm has made 1.1 of 1.10. */}}
{{- with regexFind `(?m)(: |- )[0-9]+\.[0-9]+$` (toYaml $policy) }}
  {{- fail (printf "policy: put the value that Helm reads as %s in quotes" (substr 2 -1 .)) }}
{{- end }}
{{- $schema := .Files.Get "policy.schema.json" | fromJson }}
{{- with include "vsysfs.mistake" (dict "value" $policy "schema" $schema "root" $schema "path" "policy") }}
  {{- fail (splitList "\n" . | first) }}
{{- end }}
{{- $policy = merge $policy (dict "version" 1) }}
{{- if .Values.audit }}{{ $_ := set $policy "audit" true }}{{ end }}
{{- if .Values.topology }}{{ $_ := set $policy "topology" "topology.xml" }}{{ end }}
{{- $views := $policy.views | default list }}
{{- if kindIs "map" $views }}{{ $views = list $views }}{{ end }}
{{- /* A `limit` must reach the device plugins, or they would offer devices that no pod can have. */}}
{{- with and (not $policy.limit) .Values.skipNamespacesWithoutDevices }}
  {{- $match := dict "namespace" . "has_devices" false }}
  {{- $views = prepend $views (dict "name" "skipped-without-devices" "match" $match "skip" true) }}
{{- end }}
{{- with .Values.skipNamespaces }}
  {{- $views = prepend $views (dict "name" "skipped-namespaces" "match" (dict "namespace" .) "skip" true) }}
{{- end }}
{{- with $views }}{{ $_ := set $policy "views" . }}{{ end }}
{{- toYaml $policy }}
{{- end }}
