return list_workers()
