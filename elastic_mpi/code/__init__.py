"""Has a script's tasks run the script's own modules as the script had them.

A script takes a `Snapshot` of the sources of its modules, and each graph names one. In every
process, `loading.modules` notes which source each of the user's modules was executed from. In a
worker or a coordinator it also imports them from a snapshot, whatever their files hold by then.
`capturing` finds the sources in a script, and `retired` lets functions of a replaced module be
pickled by name.
"""
